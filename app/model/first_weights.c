#include "model/first_weights.h"

#include <math.h>

#include "model/architectures.h"

/* Stored weights */

/* A model that was saved without its head lacks the body's prefix. */
static const stored_tensor *find(const weights *stored, const architecture *a, const named_tensor *tensor) {
    const stored_tensor *found = weights_find(stored, tensor->name);
    if (found) return found;
    return weights_find(stored, tensor->slot == HEAD ? USUAL_HEAD ".weight" : tensor->name + strlen(a->body));
}

/* Old files store RoPE's frequencies and the causal mask. */
static bool is_buffer(const char *name) {
    static const char *const PARTS[] = {"rotary_emb.", ".attn.bias", ".attention.bias", ".masked_bias"};
    for (int64_t i = 0; i < RSP_COUNT(PARTS); i++)
        if (strstr(name, PARTS[i])) return true;
    return false;
}

/* Of a tied head and embedding, the file may have either. */
static rsp_status find_all(first_weights *w, const weights *stored, bool is_tied, parameters *all,
                           bool *is_used) {
    const architecture *a = w->config->architecture;
    const stored_tensor *first = weights_at(stored, 0);
    for (int64_t i = 0; i < w->count; i++) {
        named_tensor *tensor = &all->tensors.items[i];
        const stored_tensor *found = find(stored, a, tensor);
        if (!found && is_tied && (tensor->slot == EMBEDDING || tensor->slot == HEAD))
            found = find(stored, a, &all->tensors.items[w->count - 1 - i]);
        if (!found)
            return RSP_FAIL(RSP_INVALID, "%s: the weights lack %s, which config.json calls for", first->path,
                            tensor->name);
        RSP_TRY(stored_check_shape(found, tensor->shape));
        w->tensors[i].stored = found, tensor->stored_type = found->type;
        is_used[found - first] = true;
    }
    for (int64_t i = 0; i < weights_count(stored); i++)
        if (!is_used[i] && !is_buffer(first[i].name))
            return RSP_FAIL(RSP_INVALID,
                            "%s: the tensor %.200s has no place in the model that config.json describes",
                            first[i].path, first[i].name);
    return RSP_OK;
}

static rsp_status compare(const adapted_tensor *a, const adapted_tensor *b, bool *are_equal) {
    enum { CHUNK = 4096 };
    *are_equal = true;
    if (a->stored == b->stored && a->rank == 0 && b->rank == 0) return RSP_OK;
    for (int64_t first = 0; *are_equal && first < a->stored->elements; first += CHUNK) {
        float left[CHUNK], right[CHUNK];
        rsp_range part = {first, rsp_min(first + CHUNK, a->stored->elements)};
        RSP_TRY(adapted_read(a, part, left));
        RSP_TRY(adapted_read(b, part, right));
        for (int64_t i = 0; i < rsp_length(part); i++) *are_equal &= left[i] == right[i];
    }
    return RSP_OK;
}

/* The head is the last tensor, so the others have their places whether or not it turns out to be tied. */
rsp_status first_weights_stored(first_weights *w, model_config *config, const weights *stored,
                                const adapter *changes, parameters *all) {
    bool is_tied = config->tied_head, *is_used;
    *w = (first_weights){.config = config, .all = all};
    config->tied_head = false;
    RSP_TRY(parameters_describe(config, all));
    RSP_TRY(RSP_NEW(w->tensors, all->tensors.count));
    w->count = all->tensors.count;
    RSP_TRY(RSP_NEW(is_used, weights_count(stored)));
    rsp_status status = find_all(w, stored, is_tied, all, is_used);
    free(is_used);
    RSP_TRY(status);
    if (changes) RSP_TRY(adapter_apply(changes, config, all, w->tensors));
    if (is_tied) RSP_TRY(compare(&w->tensors[0], &w->tensors[w->count - 1], &config->tied_head));
    if (config->tied_head) parameters_drop_head(all);
    return RSP_OK;
}

void first_weights_free(first_weights *w) {
    for (int64_t i = 0; i < w->count; i++) adapted_free(&w->tensors[i]);
    free(w->tensors);
}

/* Random weights */

rsp_status first_weights_random(first_weights *w, const model_config *config, int64_t seed, parameters *all) {
    double deviation = config->initial_deviation;
    *w = (first_weights){config, all, .seed = seed};
    if (deviation > 0 && isfinite(deviation)) return parameters_describe(config, all);
    return RSP_FAIL(RSP_INVALID, "initializer_range is %g; it must be a positive number", deviation);
}

/* Box and Muller's transform makes two neighbours of one hash. */
static void draw_normal(uint64_t key, double deviation, rsp_range part, float *values) {
    for (int64_t even = part.start / 2 * 2; even < part.end; even += 2) {
        uint64_t bits = rsp_hash(key, (uint64_t)even);
        double radius = deviation * sqrt(-2 * log(((double)(bits >> 32) + 0.5) * 0x1p-32));
        double angle = 2 * M_PI * (uint32_t)bits * 0x1p-32;
        if (even >= part.start) values[even - part.start] = (float)(radius * cos(angle));
        if (even + 1 < part.end) values[even + 1 - part.start] = (float)(radius * sin(angle));
    }
}

static void draw(const first_weights *from, const named_tensor *tensor, rsp_range part, float *values) {
    const model_config *c = from->config;
    if (tensor->shape.dims == 1) {
        for (int64_t i = 0; i < rsp_length(part); i++) values[i] = tensor->is_bias ? 0 : 1;
        return;
    }
    bool shrinks =
        c->architecture->shrinks_outputs && (tensor->slot == ATTENTION_OUT || tensor->slot == DOWN);
    uint64_t key =
        rsp_hash_bytes(rsp_hash(0, (uint64_t)from->seed), tensor->name, (int64_t)strlen(tensor->name));
    draw_normal(key, c->initial_deviation / (shrinks ? sqrt(2 * (double)c->layers) : 1), part, values);
    rsp_range pad =
        rsp_intersect(part, (rsp_range){c->pad_token * c->hidden, (c->pad_token + 1) * c->hidden});
    for (int64_t i = pad.start; tensor->slot == EMBEDDING && i < pad.end; i++) values[i - part.start] = 0;
}

rsp_status first_weights_read(const first_weights *from, const named_tensor *tensor, rsp_range part,
                              float *values) {
    if (from->tensors) return adapted_read(&from->tensors[tensor - from->all->tensors.items], part, values);
    draw(from, tensor, part, values);
    return RSP_OK;
}
