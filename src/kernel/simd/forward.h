/* Flash attention, forward: the online softmax, which accumulates keys into each query's running maximum, sum
 * and output. */
#ifndef RSP_KERNEL_SIMD_FORWARD_H
#define RSP_KERNEL_SIMD_FORWARD_H

#include <float.h>

#include "kernel/simd/scores.h"

enum { FORWARD_CACHE_FLOATS = 1 << 16 };

typedef struct forward_chunk {
    float *queries, *outputs; /* panels */
    float *maxima, *sums;     /* a float a row */
    float *keys, *values;     /* the batch */
    float *scores, *dropout;  /* tiles */
    float *part;              /* a tile, of one block among several */
    float *staging;           /* a panel as rows */
} forward_chunk;

/* A maximum starts finite, so that a masked score of -inf less the maximum is never NaN. */
static void load_state(const walk *w, const forward_chunk *c) {
    const rsp_attend *attend = w->job->attend;
    int64_t dim = attend->q.width, value_dim = attend->v.width;
    for (int64_t row = 0; row < rsp_length(w->rows); row += PANEL) {
        rsp_range rows = panel_rows(w, row);
        pack_panel(c->staging, c->queries + lane_of(row, dim), &attend->q, rows, w->head,
                   attend->scores->scale * LOG2_E);
        bool begun = false;
        for (int64_t i = 0; i < PANEL; i++) {
            const float *state =
                i < rsp_length(rows) ? rsp_array_at(&attend->statistics, rows.start + i, w->head) : NULL;
            bool has_keys = state && state[1] != 0;
            c->maxima[row + i] = has_keys ? state[0] : -FLT_MAX;
            c->sums[row + i] = has_keys ? state[1] : 0;
            begun |= has_keys;
        }
        float *outputs = c->outputs + lane_of(row, value_dim);
        if (begun)
            pack_panel(c->staging, outputs, &attend->out, rows, w->head, 1);
        else
            memset(outputs, 0, (size_t)value_dim * PANEL_STRIDE * sizeof *outputs);
    }
}

static void store_state(const walk *w, const forward_chunk *c) {
    const rsp_attend *attend = w->job->attend;
    for (int64_t row = 0; row < rsp_length(w->rows); row += PANEL) {
        rsp_range rows = panel_rows(w, row);
        transpose(rsp_array_at(&attend->out, rows.start, w->head), attend->out.token_stride,
                  c->outputs + lane_of(row, attend->v.width), PANEL_STRIDE, attend->v.width,
                  rsp_length(rows));
    }
    for (int64_t row = 0; row < rsp_length(w->rows); row++) {
        float *state = rsp_array_at(&attend->statistics, w->rows.start + row, w->head);
        state[0] = c->maxima[row], state[1] = c->sums[row];
    }
}

/* Four independent maxima, so that the instruction's latency is hidden. */
INLINE vec column_maximum(const float *scores, int64_t keys, vec floor) {
    vec chains[4] = {floor, floor, floor, floor};
    int64_t key = 0;
    for (; key + 4 <= keys; key += 4) {
        UNROLL
        for (int i = 0; i < 4; i++)
            chains[i] = vec_max(chains[i], vec_load(scores + (key + i) * PANEL_STRIDE));
    }
    for (; key < keys; key++) chains[0] = vec_max(chains[0], vec_load(scores + key * PANEL_STRIDE));
    return vec_max(vec_max(chains[0], chains[1]), vec_max(chains[2], chains[3]));
}

/* Turns scores into weights under the new maximum, and rescales what was summed under the old one. */
static void update_softmax(const forward_chunk *c, const tile *t, int64_t value_dim) {
    for (int64_t lane = 0; lane < t->lanes; lane += LANES) {
        int64_t row = t->row + lane, keys = t->keys;
        float *scores = c->scores + lane, *outputs = c->outputs + lane_of(row, value_dim);
        vec old = vec_load(c->maxima + row), maximum = column_maximum(scores, keys, old), sum = vec_splat(0);
        for (int64_t key = 0; key < keys; key++) {
            vec weight = vec_exp2(vec_sub(vec_load(scores + key * PANEL_STRIDE), maximum));
            vec_store(scores + key * PANEL_STRIDE, weight);
            sum = vec_add(sum, weight);
        }
        vec shrink = vec_exp2(vec_sub(old, maximum));
        vec_store(c->maxima + row, maximum);
        vec_store(c->sums + row, vec_fma(vec_load(c->sums + row), shrink, sum));
        for (int64_t i = 0; i < value_dim; i++)
            vec_store(outputs + i * PANEL_STRIDE, vec_mul(vec_load(outputs + i * PANEL_STRIDE), shrink));
    }
}

/* From a tile's scores, and its dropout factors if there are any. */
static void accumulate_tile(const forward_chunk *c, const tile *t, const rsp_attend *attend) {
    int64_t value_dim = attend->v.width, stride = spread(value_dim);
    update_softmax(c, t, value_dim);
    if (attend->scores->dropout > 0) scale_tile(c->scores, c->dropout, t);
    multiply(t->ahead,
             &(rsp_gemm){value_dim, t->lanes, t->keys, rsp_transposed(c->values + t->key * stride, stride),
                         rsp_row_major(c->scores, PANEL_STRIDE), c->outputs + lane_of(t->row, value_dim),
                         PANEL_STRIDE, true});
}

static void forward_tile(const forward_chunk *c, const tile *t, const rsp_attend *attend) {
    compute_scores(c->scores, NULL, t, attend, c->queries, c->keys);
    if (attend->scores->dropout > 0) draw_dropout(c->dropout, t, attend->scores);
    accumulate_tile(c, t, attend);
}

/* In exact mode a query must accumulate a batch of keys at once, however the mask and the layout cut it into
 * blocks. */
static bool must_join_blocks(const walk *w) {
    for (int64_t i = w->blocks.start, rows_end = 0; i < w->blocks.end; i++) {
        const rsp_block *block = &w->job->attend->blocks[i];
        if (block->tile.end == 0) return false;
        if (block->tile.end <= w->keys.start || block->k_row >= w->keys.end) continue;
        if (block->q_row < rows_end) return true;
        rows_end = rsp_query_rows(block).end;
    }
    return false;
}

/* Copies a tile's visible pairs to their place among a whole panel and batch. */
static void place_visible(float *whole, const float *part, const tile *t) {
    whole += t->key * PANEL_STRIDE + t->row % PANEL;
    for (int64_t key = 0; key < t->keys; key++) {
        uint64_t viewers = rsp_block_query_bits(&t->block, t->block.slice.k0 + key, t->query);
        for (int64_t lane = 0, at = key * PANEL_STRIDE; lane < t->lanes; lane += LANES, at += LANES)
            vec_store(whole + at, vec_if_bit(viewers >> lane, vec_load(part + at), vec_load(whole + at)));
    }
}

/* Treats all blocks of one panel and the batch as one tile. A pair that is in no block adds exactly 0. */
static void forward_joined(const forward_chunk *c, walk w, int64_t row) {
    const rsp_attend *attend = w.job->attend;
    tile whole = {.row = row, .lanes = rsp_round_up(rsp_length(panel_rows(&w, row)), LANES)};
    for (tile t; next_tile(&w, &t);) {
        if (t.row / PANEL != row / PANEL) continue;
        for (; whole.keys < t.key + t.keys; whole.keys++)
            for (int64_t at = whole.keys * PANEL_STRIDE; at < whole.keys * PANEL_STRIDE + PANEL; at++)
                c->scores[at] = -INFINITY, c->dropout[at] = 0;
        compute_scores(c->part, NULL, &t, attend, c->queries, c->keys);
        place_visible(c->scores, c->part, &t);
        if (attend->scores->dropout == 0) continue;
        draw_dropout(c->part, &t, attend->scores);
        place_visible(c->dropout, c->part, &t);
    }
    if (whole.keys > 0) accumulate_tile(c, &whole, attend);
}

static void forward_task(void *context, int64_t task, int thread) {
    walk w = start_walk(context, task, thread);
    const rsp_attend *attend = w.job->attend;
    if (!next_batch(&w)) return;

    forward_chunk c;
    c.queries = take_scratch(&w, panels_floats(&w, attend->q.width));
    c.outputs = take_scratch(&w, panels_floats(&w, attend->v.width));
    c.maxima = take_scratch(&w, MOST_CHUNK_ROWS);
    c.sums = take_scratch(&w, MOST_CHUNK_ROWS);
    c.keys = take_scratch(&w, BATCH_KEYS * spread(attend->k.width));
    c.values = take_scratch(&w, BATCH_KEYS * spread(attend->v.width));
    c.scores = take_scratch(&w, TILE_FLOATS);
    c.dropout = take_scratch(&w, TILE_FLOATS);
    c.part = take_scratch(&w, TILE_FLOATS);
    c.staging = take_scratch(&w, PANEL * spread(RSP_MAX_HEAD_DIM));

    load_state(&w, &c);
    do {
        pack_rows(c.keys, &attend->k, w.keys, w.kv_head, 1);
        pack_rows(c.values, &attend->v, w.keys, w.kv_head, 1);
        if (must_join_blocks(&w))
            for (int64_t row = 0; row < rsp_length(w.rows); row += PANEL) forward_joined(&c, w, row);
        else
            for (tile t; next_tile(&w, &t);) forward_tile(&c, &t, attend);
    } while (next_batch(&w));
    store_state(&w, &c);
}

static void attend_forward(rsp_cpu *cpu, const rsp_attend *attend) {
    attend_job job = {0};
    rsp_pool_run(cpu->pool, plan_job(&job, cpu, attend, FORWARD_CACHE_FLOATS), forward_task, &job);
}

#endif
