/* Lays out the activations in their allocation. The same code measures it. */
#include "engine/activations.h"

#include "base/memory.h"

/* An arena without memory only counts the floats that are asked for. */
typedef struct arena {
    float *memory;
    int64_t used;
} arena;

static matrix take(arena *from, int64_t rows, int64_t width) {
    matrix taken = {from->memory ? from->memory + from->used : NULL, rows, width, width};
    from->used += rsp_round_up(rows * width, RSP_CACHE_LINE / sizeof(float));
    return taken;
}

static int64_t lay_out(activations *a, const model_config *c, int64_t tokens, keep_mode keep) {
    arena all = {a->memory, 0};
    int64_t queries = c->heads * c->head_dim, qk = queries + c->kv_heads * c->head_dim,
            qkv = qk + c->kv_heads * c->head_dim, branch = c->norms_after ? c->hidden : 0,
            tile = rsp_min(tokens, MLP_TILE_TOKENS);
    bool norms_qk = c->qk_norm != QK_NORM_NONE;
    saved_activations layer = {0};
    for (int64_t i = 0; i <= c->layers; i++) {
        bool has_own = i == 0 || keep != KEEP_NOTHING;
        if (has_own) layer.input = take(&all, tokens, c->hidden);
        if (has_own && i < c->layers) {
            layer.attended = take(&all, tokens, queries);
            layer.lse = take(&all, tokens, c->heads);
        }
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
    a->angles = take(&all, tokens, 2 * c->rope.count);
    a->normed = take(&all, tokens, c->hidden);
    a->inner = take(&all, tile, c->intermediate);
    if (keep == KEEP_NOTHING) return all.used;
    a->d_stream = take(&all, tokens, c->hidden);
    a->d_normed = take(&all, tokens, c->hidden);
    a->d_attended = take(&all, tokens, queries);
    a->d_qkv = take(&all, tokens, qkv);
    a->d_qk = norms_qk ? take(&all, tokens, qk) : a->d_qkv;
    return all.used;
}

int64_t activations_bytes(const model_config *config, int64_t tokens, keep_mode keep) {
    return lay_out(&(activations){0}, config, tokens, keep) * (int64_t)sizeof(float);
}

rsp_status activations_init(activations *a, const model_config *config, int64_t tokens, keep_mode keep) {
    *a = (activations){.recompute = keep != KEEP_ALL};
    int64_t floats = lay_out(a, config, tokens, keep);
    RSP_TRY(RSP_NEW(a->memory, floats));
    RSP_TRY(RSP_NEW(a->layers, config->layers + 1));
    lay_out(a, config, tokens, keep);
    return RSP_OK;
}

void activations_free(activations *a) {
    free(a->layers);
    free(a->memory);
}
