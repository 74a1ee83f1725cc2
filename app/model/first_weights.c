#include "model/first_weights.h"

#include <math.h>

#include "model/architectures.h"

/* Stored weights */

/* A model that was saved without its head lacks the body's prefix. */
static const stored_tensor *find(const first_weights *from, const char *name) {
    const architecture *a = from->config->architecture;
    const stored_tensor *found = weights_find(from->stored, name);
    if (found) return found;
    if (strncmp(name, a->body, strlen(a->body)) == 0)
        return weights_find(from->stored, name + strlen(a->body));
    return weights_find(from->stored, "lm_head.weight");
}

static rsp_status check_shape(const stored_tensor *stored, tensor_shape wanted) {
    tensor_shape got = stored->shape;
    if (!stored->readable)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s: %s has type %.20s; F32, F16 and BF16 are supported",
                        stored->path, stored->name, stored->type_name);
    if (got.dims == wanted.dims && memcmp(got.sizes, wanted.sizes, (size_t)got.dims * sizeof *got.sizes) == 0)
        return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "%s: %s is %" PRId64 " by %" PRId64 " in %d dimensions, but config.json makes it %" PRId64
                    " by %" PRId64 " in %d",
                    stored->path, stored->name, got.sizes[0], got.dims > 1 ? got.sizes[1] : 1, got.dims,
                    wanted.sizes[0], wanted.sizes[1], wanted.dims);
}

/* Some files store a tied head all the same. If it is no copy, the model is not tied after all. */
static rsp_status check_tied_copy(const stored_tensor *head, const stored_tensor *embedding) {
    enum { PIECE = 4096 };
    RSP_TRY(check_shape(head, embedding->shape));
    for (int64_t first = 0; first < head->elements; first += PIECE) {
        float a[PIECE], b[PIECE];
        int64_t count = rsp_min(head->elements - first, PIECE);
        RSP_TRY(safetensors_read(head, first, count, a));
        RSP_TRY(safetensors_read(embedding, first, count, b));
        for (int64_t i = 0; i < count; i++)
            if (a[i] != b[i])
                return RSP_FAIL(RSP_INVALID,
                                "%s: %s differs from the embedding, but config.json ties them; "
                                "set tie_word_embeddings to false",
                                head->path, head->name);
    }
    return RSP_OK;
}

/* Old files store RoPE's frequencies and the causal mask. */
static bool is_buffer(const char *name) {
    static const char *const PARTS[] = {"rotary_emb.", ".attn.bias", ".attention.bias", ".masked_bias"};
    for (int64_t i = 0; i < RSP_COUNT(PARTS); i++)
        if (strstr(name, PARTS[i])) return true;
    return false;
}

static rsp_status check_extra(const first_weights *from, const parameters *all, const stored_tensor *extra) {
    char head[32];
    snprintf(head, sizeof head, "%s.weight", from->config->architecture->head);
    if (is_buffer(extra->name)) return RSP_OK;
    if (from->config->tied_head && extra == find(from, head))
        return check_tied_copy(extra, find(from, all->tensors.items[0].name));
    return RSP_FAIL(RSP_INVALID, "%s: the tensor %.200s has no place in the model that config.json describes",
                    extra->path, extra->name);
}

static rsp_status check_stored(const first_weights *from, parameters *all, bool *is_used) {
    const stored_tensor *stored = weights_at(from->stored, 0);
    for (named_tensor *tensor = all->tensors.items; tensor < all->tensors.items + all->tensors.count;
         tensor++) {
        const stored_tensor *found = find(from, tensor->name);
        if (!found)
            return RSP_FAIL(RSP_INVALID, "%s: the weights lack %s, which config.json calls for", stored->path,
                            tensor->name);
        RSP_TRY(check_shape(found, tensor->shape));
        tensor->stored_type = found->type;
        is_used[found - stored] = true;
    }
    for (int64_t i = 0; i < weights_count(from->stored); i++)
        if (!is_used[i]) RSP_TRY(check_extra(from, all, stored + i));
    return RSP_OK;
}

rsp_status first_weights_check(const first_weights *from, parameters *all) {
    double deviation = from->config->initial_deviation;
    if (!from->stored && !(deviation > 0 && isfinite(deviation)))
        return RSP_FAIL(RSP_INVALID, "initializer_range is %g; it must be a positive number", deviation);
    if (!from->stored) return RSP_OK;
    bool *is_used;
    RSP_TRY(RSP_NEW(is_used, weights_count(from->stored)));
    rsp_status status = check_stored(from, all, is_used);
    free(is_used);
    return status;
}

/* Random weights */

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
    if (from->stored) return safetensors_read(find(from, tensor->name), part.start, rsp_length(part), values);
    draw(from, tensor, part, values);
    return RSP_OK;
}
