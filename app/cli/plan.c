/* Implements `ringspan plan`: it makes every rank's plan in one process, and runs none. */
#include "cli/plan.h"

#include <ctype.h>
#include <math.h>

#include "cli/commands.h"
#include "formats/text.h"
#include "hub/locate.h"
#include "os/file.h"

enum { MOST_DOCUMENTS = 1 << 24 };

/* A line holds one whole number, as 512, 512.0 or 5.12e2, or nothing. */
static rsp_status add_length(const char *path, int64_t line, char *text, int64_list *lengths) {
    char *end = strchr(text, '\0'), *rest;
    while (isspace((unsigned char)*text)) text++;
    while (text < end && isspace((unsigned char)end[-1])) *--end = '\0';
    if (text == end) return RSP_OK;
    double length = strtod(text, &rest);
    /* 2.000 is two thousand in much of the world. */
    const char *point = strchr(text, '.');
    bool ambiguous = point && strlen(point) == 4 && strspn(point + 1, "0123456789") == 3;
    if (rest != end || ambiguous || !(length >= 0 && length <= 0x1p53) || length != floor(length))
        return RSP_FAIL(RSP_INVALID,
                        "%s:%" PRId64
                        ": '%.40s' is not a length; each line must hold one whole number, without separators",
                        path, line, text);
    if (lengths->count == MOST_DOCUMENTS)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s lists over the limit of %d documents; give one row's", path,
                        MOST_DOCUMENTS);
    return RSP_PUSH(*lengths, (int64_t)length);
}

static rsp_status read_lengths(const char *path, int64_list *lengths) {
    byte_list text = {0};
    rsp_status status = text_read_file(path, &text);
    char *rest = text.items;
    for (int64_t line = 1; status == RSP_OK && rest; line++)
        status = add_length(path, line, strsep(&rest, "\n"), lengths);
    free(text.items);
    return status;
}

static rsp_status make_mask(const options *given, preview *p) {
    if (!given->tokens == !given->docs) return RSP_FAIL(RSP_INVALID, "plan takes one of --tokens and --docs");
    if (given->sink_tokens && !given->sliding_window)
        return RSP_FAIL(RSP_INVALID, "--sink-tokens needs --sliding-window");
    rsp_mask_options how = RSP_MASK_DEFAULTS;
    how.causal = !given->full_mask;
    how.window_left = given->sliding_window - 1;
    how.window_right = how.causal ? -1 : how.window_left;
    how.sink_tokens = given->sink_tokens;
    how.block = given->block;
    int64_list lengths = {0};
    rsp_status status = given->docs ? read_lengths(given->docs, &lengths) : RSP_PUSH(lengths, given->tokens);
    if (status == RSP_OK) status = rsp_mask_from_documents(lengths.items, lengths.count, &how, &p->mask);
    if (status == RSP_OK && rsp_mask_tokens(p->mask) == 0)
        status = RSP_FAIL(RSP_INVALID, "%s lists no token", given->docs);
    p->documents = lengths.count;
    free(lengths.items);
    return status;
}

/* The shape comes from the flags, then from the model, and by default from Llama 3 8B. */
static rsp_status find_shape(const options *given, rsp_shape *shape) {
    *shape = (rsp_shape){32, given->shape.heads ? given->shape.heads : 8, 128, 128, RSP_F32};
    if (given->model) {
        model_location at;
        rsp_status status = model_locate(given->model, HUB_CONFIG, &at);
        if (status == RSP_OK) status = model_fetch_rest(&at);
        if (status == RSP_OK) status = config_read_shape(at.base, shape);
        model_location_free(&at);
        RSP_TRY(status);
    }
    if (given->shape.heads) shape->heads = given->shape.heads;
    if (given->shape.kv_heads) shape->kv_heads = given->shape.kv_heads;
    if (given->shape.dim) shape->dim = shape->value_dim = given->shape.dim;
    shape->type = given->shape.type;
    return RSP_OK;
}

rsp_status run_plan(options *given) {
    preview p = {.degree = (int)given->cp,
                 .has_timeline = given->timeline != NULL,
                 .asked = options_splitting(given).plan};
    rsp_status status;
    if (given->svg) RSP_TRY(path_check_unused(given->svg));
    if (given->timeline) RSP_TRY(path_check_unused(given->timeline));
    RSP_TRY_OR_DONE(make_mask(given, &p));
    RSP_TRY_OR_DONE(find_shape(given, &p.shape));
    RSP_TRY_OR_DONE(preview_make_plans(&p, given->layout));
    if (given->timeline)
        RSP_TRY_OR_DONE(preview_write_timeline(&p, given->timeline));
    else if (p.simulator)
        RSP_TRY_OR_DONE(rsp_simulate(p.simulator, NULL, NULL, &p.simulated));
    if (given->svg) RSP_TRY_OR_DONE(preview_draw(&p, given->svg));
    if (given->as_json)
        preview_print_json(&p);
    else
        status = preview_print_tables(&p);
done:
    free(p.ranks);
    rsp_simulator_destroy(p.simulator);
    rsp_layout_destroy(p.layout);
    rsp_mask_destroy(p.mask);
    return status;
}
