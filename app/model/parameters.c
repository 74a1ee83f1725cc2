#include "model/parameters.h"

#include <string.h>

#include "base/integer.h"

typedef enum size { NONE, HIDDEN, QUERIES, KEYS, INNER, VOCABULARY, SIZES } size;
typedef enum condition { ALWAYS, IF_ATTENTION_BIAS, IF_MLP_BIAS, IF_UNTIED, CONDITIONS } condition;

typedef struct tensor_row {
    const char *name;
    slot slot;
    size rows, columns;
    condition condition;
} tensor_row;

#define EMBEDDING_NAME "model.embed_tokens.weight"
#define HEAD_NAME "lm_head.weight"

static const tensor_row BEFORE_LAYERS[] = {{EMBEDDING_NAME, EMBEDDING, VOCABULARY, HIDDEN, ALWAYS}, {0}};

static const tensor_row IN_A_LAYER[] = {
    {"input_layernorm.weight", ATTENTION_NORM, HIDDEN, NONE, ALWAYS},
    {"self_attn.q_proj.weight", QKV, QUERIES, HIDDEN, ALWAYS},
    {"self_attn.k_proj.weight", QKV, KEYS, HIDDEN, ALWAYS},
    {"self_attn.v_proj.weight", QKV, KEYS, HIDDEN, ALWAYS},
    {"self_attn.q_proj.bias", QKV_BIAS, QUERIES, NONE, IF_ATTENTION_BIAS},
    {"self_attn.k_proj.bias", QKV_BIAS, KEYS, NONE, IF_ATTENTION_BIAS},
    {"self_attn.v_proj.bias", QKV_BIAS, KEYS, NONE, IF_ATTENTION_BIAS},
    {"self_attn.o_proj.weight", ATTENTION_OUT, HIDDEN, QUERIES, ALWAYS},
    {"self_attn.o_proj.bias", ATTENTION_OUT_BIAS, HIDDEN, NONE, IF_ATTENTION_BIAS},
    {"post_attention_layernorm.weight", MLP_NORM, HIDDEN, NONE, ALWAYS},
    {"mlp.gate_proj.weight", GATE_UP, INNER, HIDDEN, ALWAYS},
    {"mlp.up_proj.weight", GATE_UP, INNER, HIDDEN, ALWAYS},
    {"mlp.gate_proj.bias", GATE_UP_BIAS, INNER, NONE, IF_MLP_BIAS},
    {"mlp.up_proj.bias", GATE_UP_BIAS, INNER, NONE, IF_MLP_BIAS},
    {"mlp.down_proj.weight", DOWN, HIDDEN, INNER, ALWAYS},
    {"mlp.down_proj.bias", DOWN_BIAS, HIDDEN, NONE, IF_MLP_BIAS},
    {0},
};

static const tensor_row AFTER_LAYERS[] = {
    {"model.norm.weight", FINAL_NORM, HIDDEN, NONE, ALWAYS},
    {HEAD_NAME, HEAD, VOCABULARY, HIDDEN, IF_UNTIED},
    {0},
};

static rsp_status describe_unit(parameters *all, const model_config *c, const char *prefix,
                                const tensor_row *rows) {
    const int64_t sizes[SIZES] = {
        1, c->hidden, c->heads * c->head_dim, c->kv_heads * c->head_dim, c->intermediate, c->vocabulary};
    const bool holds[CONDITIONS] = {true, c->attention_bias, c->mlp_bias, !c->tied_head};
    int64_t offset = 0;
    for (const tensor_row *row = rows; row->name; row++) {
        if (!holds[row->condition]) continue;
        named_tensor tensor = {
            .shape = {row->columns == NONE ? 1 : 2, {sizes[row->rows], sizes[row->columns]}},
            .slot = row->slot,
            .unit = all->units.count,
            .offset = offset,
            .count = sizes[row->rows] * sizes[row->columns]};
        snprintf(tensor.name, sizeof tensor.name, "%s%s", prefix, row->name);
        RSP_TRY(RSP_PUSH(all->tensors, tensor));
        offset += tensor.count;
    }
    return RSP_PUSH(all->units, (unit){.count = offset});
}

rsp_status parameters_describe(const model_config *config, parameters *all) {
    *all = (parameters){0};
    RSP_TRY(describe_unit(all, config, "", BEFORE_LAYERS));
    for (int layer = 0; layer < config->layers; layer++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "model.layers.%d.", layer);
        RSP_TRY(describe_unit(all, config, prefix, IN_A_LAYER));
    }
    return describe_unit(all, config, "", AFTER_LAYERS);
}

void parameters_free(parameters *all) {
    for (int64_t i = 0; i < all->units.count; i++) {
        free(all->units.items[i].values);
        free(all->units.items[i].gradients);
    }
    free(all->units.items);
    free(all->tensors.items);
}

int64_t parameters_count(const parameters *all) {
    int64_t count = 0;
    for (int64_t i = 0; i < all->units.count; i++) count += all->units.items[i].count;
    return count;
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
                                "%s: " HEAD_NAME " differs from the embedding, but config.json ties them; "
                                "set tie_word_embeddings to false",
                                head->path);
    }
    return RSP_OK;
}

static bool is_described(const parameters *all, const char *name) {
    for (int64_t i = 0; i < all->tensors.count; i++)
        if (strcmp(all->tensors.items[i].name, name) == 0) return true;
    return false;
}

rsp_status parameters_check(const parameters *all, const weights *stored) {
    for (int64_t i = 0; i < all->tensors.count; i++) {
        const named_tensor *tensor = &all->tensors.items[i];
        const stored_tensor *found = weights_find(stored, tensor->name);
        if (!found)
            return RSP_FAIL(RSP_INVALID, "%s: the weights lack %s, which config.json calls for",
                            weights_at(stored, 0)->path, tensor->name);
        RSP_TRY(check_shape(found, tensor->shape));
    }
    for (int64_t i = 0; i < weights_count(stored); i++) {
        const stored_tensor *extra = weights_at(stored, i);
        if (is_described(all, extra->name) || strstr(extra->name, "rotary_emb."))
            continue; /* old files store RoPE's buffers */
        if (strcmp(extra->name, HEAD_NAME) != 0)
            return RSP_FAIL(RSP_INVALID,
                            "%s: the tensor %.200s has no place in the model that config.json describes",
                            extra->path, extra->name);
        RSP_TRY(check_tied_copy(extra, weights_find(stored, EMBEDDING_NAME)));
    }
    return RSP_OK;
}

rsp_status parameters_load(parameters *all, const weights *stored, bool with_gradients) {
    for (int64_t i = 0; i < all->tensors.count; i++) {
        named_tensor *tensor = &all->tensors.items[i];
        unit *u = &all->units.items[tensor->unit];
        if (!u->values) RSP_TRY(RSP_NEW(u->values, u->count));
        if (!u->gradients && with_gradients) RSP_TRY(RSP_NEW(u->gradients, u->count));
        if (!u->view.value[tensor->slot]) {
            u->view.value[tensor->slot] = u->values + tensor->offset;
            u->view.gradient[tensor->slot] = with_gradients ? u->gradients + tensor->offset : NULL;
        }
        const stored_tensor *found = weights_find(stored, tensor->name);
        tensor->stored_type = found->type;
        RSP_TRY(safetensors_read(found, 0, tensor->count, u->values + tensor->offset));
    }
    return RSP_OK;
}

/* Every rank holds every unit, so nothing moves. */
const unit_view *parameters_acquire(parameters *all, int64_t index) {
    unit *u = &all->units.items[index];
    u->lent = u->view;
    return &u->lent;
}

void parameters_release(parameters *all, int64_t index) { all->units.items[index].lent = (unit_view){0}; }

rsp_status parameters_to_write(const parameters *all, bool gradients, int type, tensor_to_write **tensors) {
    RSP_TRY(RSP_NEW(*tensors, all->tensors.count));
    for (int64_t i = 0; i < all->tensors.count; i++) {
        const named_tensor *tensor = &all->tensors.items[i];
        const unit *u = &all->units.items[tensor->unit];
        (*tensors)[i] = (tensor_to_write){tensor->name, tensor->shape,
                                          type == AS_STORED ? tensor->stored_type : (rsp_type)type,
                                          (gradients ? u->gradients : u->values) + tensor->offset};
    }
    return RSP_OK;
}
