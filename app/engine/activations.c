/* Lays out the activations in their allocation. The same code measures it. */
#include "engine/activations.h"

#include "base/memory.h"
#include "device/sizes.h"

/* An arena without memory only counts the bytes that are asked for. */
typedef struct arena {
    char *memory;
    rsp_type type;
    int64_t used;
} arena;

static matrix take_as(arena *from, rsp_type type, int64_t rows, int64_t width) {
    matrix taken = matrix_of(from->memory ? from->memory + from->used : NULL, type, rows, width);
    from->used += rsp_round_up(matrix_bytes(taken), GPU_ALIGNMENT);
    return taken;
}

static matrix take(arena *from, int64_t rows, int64_t width) {
    return take_as(from, from->type, rows, width);
}

static void take_kept(arena *from, saved_activations *layer, const model_config *c, int64_t tokens,
                      bool attends) {
    layer->input = take(from, tokens, c->hidden);
    if (attends) layer->attended = take(from, tokens, c->heads * c->head_dim);
    if (attends) layer->lse = take_as(from, RSP_F32, tokens, c->heads);
}

static int64_t lay_out(activations *a, const model_config *c, int64_t tokens) {
    arena all = {a->memory, a->plan.type, 0};
    keep_mode keep = a->plan.keep;
    int64_t queries = c->heads * c->head_dim, qk = queries + c->kv_heads * c->head_dim,
            qkv = qk + c->kv_heads * c->head_dim, branch = c->norms_after ? c->hidden : 0,
            tile = rsp_min(tokens, a->plan.tile_tokens);
    bool norms_qk = c->qk_norm != QK_NORM_NONE;
    saved_activations layer = {0};
    for (int64_t i = 0; i <= c->layers; i++) {
        bool takes_turns = i >= 2 && i < a->plan.offloaded_layers + 2;
        if (takes_turns && a->layers) layer = a->layers[i - 2];
        if (!takes_turns && (i == 0 || keep != KEEP_NOTHING))
            take_kept(&all, &layer, c, tokens, i < c->layers);
        if (i < (keep == KEEP_ALL ? c->layers : 1)) {
            layer.qkv = take(&all, tokens, qkv);
            layer.qk = norms_qk ? take(&all, tokens, qk) : layer.qkv;
            if (i == 0 || !c->parallel_residual) layer.middle = take(&all, tokens, c->hidden);
            layer.up = take(&all, keep == KEEP_ALL ? tokens : tile, config_up_width(c));
            layer.attention_branch = take(&all, tokens, branch);
            layer.mlp_branch = take(&all, tokens, branch);
        }
        if (a->layers) a->layers[i] = layer;
    }
    a->angles = take_as(&all, RSP_F32, tokens, 2 * c->rope.count);
    a->normed = take(&all, tokens, c->hidden);
    a->inner = take(&all, tile, c->intermediate);
    if (keep == KEEP_NOTHING) return all.used;
    a->indices = take_as(&all, RSP_F32, tokens, sizeof *a->indices / sizeof(float)).data;
    a->d_stream = take(&all, tokens, c->hidden);
    a->d_normed = take(&all, tokens, c->hidden);
    a->d_attended = take(&all, tokens, queries);
    a->d_qkv = take(&all, tokens, qkv);
    a->d_qk = norms_qk ? take(&all, tokens, qk) : a->d_qkv;
    return all.used;
}

int64_t activations_bytes(const model_config *config, int64_t tokens, activation_plan plan) {
    return lay_out(&(activations){.plan = plan}, config, tokens);
}

int64_t activations_host_bytes(const model_config *config, int64_t tokens, activation_plan plan) {
    arena one = {NULL, plan.type, 0};
    take_kept(&one, &(saved_activations){0}, config, tokens, true);
    return plan.offloaded_layers * one.used;
}

rsp_status activations_init(activations *a, device *d, const model_config *config, int64_t tokens,
                            activation_plan plan) {
    *a = (activations){.plan = plan};
    RSP_TRY(d->allocate(d, activations_bytes(config, tokens, plan), &a->memory));
    RSP_TRY(RSP_NEW(a->layers, config->layers + 1));
    lay_out(a, config, tokens);
    if (plan.offloaded_layers == 0) return RSP_OK;
    void *memory;
    RSP_TRY(d->allocate_on_host(d, activations_host_bytes(config, tokens, plan), &memory));
    RSP_TRY(RSP_NEW(a->on_host, plan.offloaded_layers));
    arena host = {memory, plan.type, 0};
    for (int64_t i = 0; i < plan.offloaded_layers; i++)
        take_kept(&host, &a->on_host[i], config, tokens, true);
    return RSP_OK;
}

void activations_free(activations *a, device *d) {
    free(a->layers);
    free(a->on_host);
    if (a->memory) d->release(d, a->memory);
}

void activations_move(const activations *a, device *d, int64_t layer, int64_t tokens, bool to_host) {
    if (a->plan.offloaded_layers > 0) d->wait_for_copies(d);
    if (layer < 0 || layer >= a->plan.offloaded_layers) return;
    const saved_activations *to = (to_host ? a->on_host : a->layers) + layer,
                            *from = (to_host ? a->layers : a->on_host) + layer;
    d->start_copy(d, to->input.data, from->input.data, matrix_bytes(matrix_rows(to->input, 0, tokens)));
    d->start_copy(d, to->attended.data, from->attended.data,
                  matrix_bytes(matrix_rows(to->attended, 0, tokens)));
    d->start_copy(d, to->lse.data, from->lse.data, matrix_bytes(matrix_rows(to->lse, 0, tokens)));
}
