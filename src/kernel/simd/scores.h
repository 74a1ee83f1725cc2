/* What happens to a tile of scores between q.k and the softmax, in units of log 2. Each option is a pass of
 * its own over a tile in the first-level cache, so plain attention pays for none. */
#ifndef RSP_KERNEL_SIMD_SCORES_H
#define RSP_KERNEL_SIMD_SCORES_H

#include "base/dropout.h"
#include "kernel/simd/walk.h"

/* `slopes`, if given, gets the derivative. */
static void cap_scores(float *scores, float *slopes, const tile *t, float softcap) {
    vec cap = vec_splat(softcap * LOG2_E), inverse = vec_splat(LN_2 / softcap), one = vec_splat(1);
    for (int64_t key = 0; key < t->keys; key++) {
        for (int64_t at = key * PANEL_STRIDE; at < key * PANEL_STRIDE + t->lanes; at += LANES) {
            vec squashed = vec_tanh(vec_mul(vec_load(scores + at), inverse));
            vec_store(scores + at, vec_mul(squashed, cap));
            if (slopes) vec_store(slopes + at, vec_sub(one, vec_mul(squashed, squashed)));
        }
    }
}

static void add_alibi(float *scores, const tile *t, float slope) {
    for (int64_t key = 0; key < t->keys; key++, scores += PANEL_STRIDE) {
        float distance = (float)(t->block.slice.k0 + key - t->query + t->block.slice.offset);
        for (int lane = 0; lane < (int)t->lanes; lane++)
            scores[lane] -= slope * LOG2_E * fabsf(distance - (float)lane);
    }
}

static void add_bias(float *scores, const tile *t, const rsp_attend *attend) {
    const rsp_slice *slice = &t->block.slice;
    const int64_t *strides = attend->scores->bias_strides, pitch = attend->row_pitch;
    const float *bias =
        attend->scores->bias + slice->q0 / pitch * attend->bias_row_stride + t->head * strides[0];
    for (int64_t query = slice->q0; query < slice->q1; query++) {
        const float *row = bias + query % pitch * strides[1] + slice->k0 % pitch * strides[2];
        for (int64_t key = 0; key < t->keys; key++)
            scores[key * PANEL_STRIDE + query - t->query] += LOG2_E * row[key * strides[2]];
    }
}

static void mask_scores(float *scores, const tile *t) {
    const rsp_slice *slice = &t->block.slice;
    bool uncut = slice->lo == slice->k0 - (slice->q1 - 1) && slice->hi == slice->k1 - 1 - slice->q0;
    if (uncut && !t->block.bits && slice->q1 - slice->q0 == t->lanes) return;
    for (int64_t key = slice->k0; key < slice->k1; key++, scores += PANEL_STRIDE) {
        uint64_t viewers = rsp_block_query_bits(&t->block, key, t->query);
        for (int64_t lane = 0; lane < t->lanes; lane += LANES)
            vec_store(scores + lane,
                      vec_if_bit(viewers >> lane, vec_load(scores + lane), vec_splat(-INFINITY)));
    }
}

/* `queries` are the chunk's panels, already times scale and log2(e); `keys` is the packed batch. */
static void compute_scores(float *scores, float *slopes, const tile *t, const rsp_attend *attend,
                           const float *queries, const float *keys) {
    const rsp_scores *options = attend->scores;
    int64_t dim = attend->q.width;
    multiply(t->ahead,
             &(rsp_gemm){t->keys, t->lanes, dim, rsp_row_major(keys + t->key * spread(dim), spread(dim)),
                         rsp_row_major(queries + lane_of(t->row, dim), PANEL_STRIDE), scores, PANEL_STRIDE,
                         false});
    if (options->softcap > 0) cap_scores(scores, slopes, t, options->softcap);
    if (options->alibi_slopes) add_alibi(scores, t, options->alibi_slopes[t->head]);
    if (options->bias) add_bias(scores, t, attend);
    mask_scores(scores, t);
}

/* 0 for a dropped pair and 1 / (1 - p) for a kept one. */
static void draw_dropout(float *factors, const tile *t, const rsp_scores *options) {
    uint32_t low[PANEL], high[PANEL], threshold = rsp_dropout_threshold(options->dropout);
    float kept = 1 / (1 - options->dropout);
    for (int64_t lane = 0; lane < t->lanes; lane++) {
        uint64_t stream = rsp_dropout_stream(options->dropout_seed, t->head, t->query + lane);
        low[lane] = (uint32_t)stream, high[lane] = (uint32_t)(stream >> 32);
    }
    for (int64_t key = t->block.slice.k0; key < t->block.slice.k1; key++, factors += PANEL_STRIDE)
        for (int64_t lane = 0; lane < t->lanes; lane++)
            factors[lane] = rsp_dropout_draw(low[lane], high[lane], (uint32_t)key) < threshold ? 0 : kept;
}

static void scale_tile(float *values, const float *factors, const tile *t) {
    for (int64_t key = 0; key < t->keys; key++)
        for (int64_t at = key * PANEL_STRIDE; at < key * PANEL_STRIDE + t->lanes; at += LANES)
            vec_store(values + at, vec_mul(vec_load(values + at), vec_load(factors + at)));
}

#endif
