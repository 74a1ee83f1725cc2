/* The post-processor: special tokens around the text's own ids, most often a BOS before them. */
#include "io/tokenizer/step.h"

enum { THE_TEXT = -1 };

typedef struct template_step {
    step base;
    token_list slots; /* ids, and THE_TEXT */
} template_step;

bool template_has_text_once(const step *base) {
    const token_list *slots = &((const template_step *)base)->slots;
    int64_t times = 0;
    for (int64_t i = 0; i < slots->count; i++) times += slots->items[i] == THE_TEXT;
    return times == 1;
}

rsp_status template_run_part(step *base, byte_span text, unsigned holds, token_list *ids) {
    const token_list *slots = &((template_step *)base)->slots;
    unsigned side = TEXT_START;
    for (int64_t i = 0; i < slots->count; i++) {
        if (slots->items[i] == THE_TEXT) {
            RSP_TRY(step_pass(base, text, ids));
            side = TEXT_END;
        } else if (holds & side) {
            RSP_TRY(RSP_PUSH(*ids, slots->items[i]));
        }
    }
    return RSP_OK;
}

static rsp_status run(step *base, byte_span text, token_list *ids) {
    return template_run_part(base, text, TEXT_START | TEXT_END, ids);
}

static void release(step *base) { free(((template_step *)base)->slots.items); }

static rsp_status add_slots(template_step *self, json *item, json *special_tokens) {
    if (json_is_text(json_get(json_get(item, "Sequence"), "id"), "A")) return RSP_PUSH(self->slots, THE_TEXT);
    const char *name = json_as_text(json_get(json_get(item, "SpecialToken"), "id")).bytes;
    json *ids = name ? json_get(json_get(special_tokens, name), "ids") : NULL;
    if (json_length(ids) < 0)
        return RSP_FAIL(RSP_INVALID, "the template's %.80s is neither the text nor one of its special_tokens",
                        json_show(item));
    for (int64_t i = 0; i < json_length(ids); i++) {
        int32_t id;
        RSP_TRY(setting_as_id(json_at(ids, i), &id));
        RSP_TRY(RSP_PUSH(self->slots, id));
    }
    return RSP_OK;
}

rsp_status add_template(step **chain, json *settings) {
    if (*chain) return RSP_FAIL(RSP_UNSUPPORTED, "a second TemplateProcessing is not supported");
    json *items = json_get(settings, "single");
    if (json_length(items) < 1)
        return RSP_FAIL(RSP_INVALID, "TemplateProcessing has no template for a single text");
    step *base;
    RSP_TRY(step_add(chain, sizeof(template_step), (step){run, release, NULL}, &base));
    template_step *self = (template_step *)base;
    for (int64_t i = 0; i < json_length(items); i++)
        RSP_TRY(add_slots(self, json_at(items, i), json_get(settings, "special_tokens")));
    return RSP_OK;
}
