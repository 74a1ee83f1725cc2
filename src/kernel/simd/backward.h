/* Flash attention, backward: computes each tile's weights again from the log-sum-exp, once for all three
 * gradients.
 *
 * A task owns its rows of dQ, but shares dK and dV with every task of the same KV head. It adds a batch's
 * share only when all earlier tasks have passed those keys. So sums have one order whatever the threads,
 * one KV head can keep many threads busy, and no thread needs a copy of dK. */
#ifndef RSP_KERNEL_SIMD_BACKWARD_H
#define RSP_KERNEL_SIMD_BACKWARD_H

#include <sched.h>

#include "kernel/simd/scores.h"

enum { BACKWARD_CACHE_FLOATS = 3 << 14 };

typedef struct backward_chunk {
    float *queries, *d_outputs, *d_queries;       /* panels */
    float *query_rows, *d_output_rows;            /* the first two again, as rows */
    float *lse, *deltas;                          /* a float a row; lse in units of log 2 */
    float *keys, *values, *d_keys, *d_values;     /* the batch */
    float *weights, *d_scores, *slopes, *dropout; /* tiles */
} backward_chunk;

static void load_chunk(const walk *w, const backward_chunk *c) {
    const rsp_attend *attend = w->job->attend;
    int64_t dim = attend->q.width, value_dim = attend->v.width, count = rsp_length(w->rows);
    for (int64_t row = 0; row < count; row += PANEL) {
        pack_panel(c->query_rows + row * spread(dim), c->queries + lane_of(row, dim), &attend->q,
                   panel_rows(w, row), w->head, attend->scores->scale * LOG2_E);
        pack_panel(c->d_output_rows + row * spread(value_dim), c->d_outputs + lane_of(row, value_dim),
                   &attend->out, panel_rows(w, row), w->head, 1);
    }
    memset(c->d_queries, 0, (size_t)panels_floats(w, dim) * sizeof(float));
    for (int64_t row = 0; row < rsp_round_up(count, LANES); row++) {
        const float *given =
            row < count ? rsp_array_at(&attend->statistics, w->rows.start + row, w->head) : NULL;
        /* Under +inf, every weight of a query that saw no key is 0. */
        bool has_keys = given && given[0] != -INFINITY;
        c->lse[row] = has_keys ? (float)(given[0] * M_LOG2E) : INFINITY;
        c->deltas[row] = has_keys ? given[1] : 0;
    }
}

static void add_rows(const rsp_array *to, rsp_range rows, int64_t head, const float *from, float factor) {
    int64_t stride = spread(to->width);
    for (int64_t row = rows.start; row < rows.end; row++, from += stride) {
        if (row + ROWS_AHEAD < rows.end) prefetch_row(to, row + ROWS_AHEAD, head);
        add_row(rsp_array_at(to, row, head), from, to->width, factor);
    }
}

static void store_chunk(const walk *w, const backward_chunk *c) {
    const rsp_array *dq = &w->job->attend->dq;
    for (int64_t row = 0; row < rsp_length(w->rows); row += PANEL) {
        rsp_range rows = panel_rows(w, row);
        transpose(c->query_rows, spread(dq->width), c->d_queries + lane_of(row, dq->width), PANEL_STRIDE,
                  dq->width, rsp_length(rows));
        add_rows(dq, rows, w->head, c->query_rows, w->job->attend->scores->scale);
    }
}

/* From scores and the weights' gradient, in place, to weights and the scores' gradient. */
static void differentiate_softmax(const backward_chunk *c, const tile *t) {
    float *weights = c->weights, *d_scores = c->d_scores;
    for (int64_t lane = 0; lane < t->lanes; lane += LANES) {
        vec lse = vec_load(c->lse + t->row + lane), delta = vec_load(c->deltas + t->row + lane);
        for (int64_t at = lane, end = t->keys * PANEL_STRIDE; at < end; at += PANEL_STRIDE) {
            vec weight = vec_exp2(vec_sub(vec_load(weights + at), lse));
            vec_store(weights + at, weight);
            vec_store(d_scores + at, vec_mul(weight, vec_sub(vec_load(d_scores + at), delta)));
        }
    }
}

static void backward_tile(const backward_chunk *c, const tile *t, const rsp_attend *attend) {
    int64_t dim = attend->q.width, value_dim = attend->v.width;
    int64_t k_stride = spread(dim), v_stride = spread(value_dim);
    bool drops = attend->scores->dropout > 0;

    compute_scores(c->weights, c->slopes, t, attend, c->queries, c->keys);
    /* dP = V dO */
    multiply(t->ahead,
             &(rsp_gemm){t->keys, t->lanes, value_dim, rsp_row_major(c->values + t->key * v_stride, v_stride),
                         rsp_row_major(c->d_outputs + lane_of(t->row, value_dim), PANEL_STRIDE), c->d_scores,
                         PANEL_STRIDE, false});
    if (drops) {
        draw_dropout(c->dropout, t, attend->scores);
        scale_tile(c->d_scores, c->dropout, t);
    }
    differentiate_softmax(c, t);
    if (drops) scale_tile(c->weights, c->dropout, t);
    if (attend->scores->softcap > 0) scale_tile(c->d_scores, c->slopes, t);

    /* dV += P dO,  dK += dS Q,  dQ += K dS */
    multiply(t->ahead, &(rsp_gemm){t->keys, value_dim, t->lanes, rsp_row_major(c->weights, PANEL_STRIDE),
                                   rsp_row_major(c->d_output_rows + t->row * v_stride, v_stride),
                                   c->d_values + t->key * v_stride, v_stride, true});
    multiply(t->ahead, &(rsp_gemm){t->keys, dim, t->lanes, rsp_row_major(c->d_scores, PANEL_STRIDE),
                                   rsp_row_major(c->query_rows + t->row * k_stride, k_stride),
                                   c->d_keys + t->key * k_stride, k_stride, true});
    multiply(t->ahead,
             &(rsp_gemm){dim, t->lanes, t->keys, rsp_transposed(c->keys + t->key * k_stride, k_stride),
                         rsp_row_major(c->d_scores, PANEL_STRIDE), c->d_queries + lane_of(t->row, dim),
                         PANEL_STRIDE, true});
}

/* Tasks publish their progress in task order, so a task that has published its own can find every earlier one
 * that still runs.
 */
static void announce(attend_job *job, int64_t task, int thread) {
    while (job->started != task) sched_yield();
    job->cpu->progress[thread].key_row = 0;
    job->cpu->progress[thread].task = task;
    job->started++;
}

static void await_earlier_tasks(const walk *w, int64_t task) {
    const rsp_cpu *cpu = w->job->cpu;
    for (int thread = 0; thread < rsp_pool_threads(cpu->pool); thread++) {
        for (const rsp_progress *other = &cpu->progress[thread];; sched_yield()) {
            int64_t its_task = other->task;
            if (its_task >= task || kv_head_of(w->job->attend, its_task) != w->kv_head) break;
            if (other->key_row >= w->keys.end) break;
        }
    }
}

static void backward_chunk_walk(walk *w, int64_t task) {
    const rsp_attend *attend = w->job->attend;
    int64_t k_stride = spread(attend->k.width), v_stride = spread(attend->v.width);
    backward_chunk c;
    c.queries = take_scratch(w, panels_floats(w, attend->q.width));
    c.d_outputs = take_scratch(w, panels_floats(w, attend->v.width));
    c.d_queries = take_scratch(w, panels_floats(w, attend->q.width));
    c.query_rows = take_scratch(w, w->job->chunk_rows * k_stride);
    c.d_output_rows = take_scratch(w, w->job->chunk_rows * v_stride);
    c.lse = take_scratch(w, MOST_CHUNK_ROWS);
    c.deltas = take_scratch(w, MOST_CHUNK_ROWS);
    c.keys = take_scratch(w, BATCH_KEYS * k_stride);
    c.values = take_scratch(w, BATCH_KEYS * v_stride);
    c.d_keys = take_scratch(w, BATCH_KEYS * k_stride);
    c.d_values = take_scratch(w, BATCH_KEYS * v_stride);
    c.weights = take_scratch(w, TILE_FLOATS);
    c.d_scores = take_scratch(w, TILE_FLOATS);
    c.slopes = take_scratch(w, TILE_FLOATS);
    c.dropout = take_scratch(w, TILE_FLOATS);

    load_chunk(w, &c);
    do {
        w->job->cpu->progress[w->thread].key_row = w->keys.start;
        pack_rows(c.keys, &attend->k, w->keys, w->kv_head, 1);
        pack_rows(c.values, &attend->v, w->keys, w->kv_head, 1);
        memset(c.d_keys, 0, (size_t)(rsp_length(w->keys) * k_stride) * sizeof(float));
        memset(c.d_values, 0, (size_t)(rsp_length(w->keys) * v_stride) * sizeof(float));
        for (tile t; next_tile(w, &t);) backward_tile(&c, &t, attend);
        await_earlier_tasks(w, task);
        add_rows(&attend->dk, w->keys, w->kv_head, c.d_keys, LN_2); /* the packed queries carry log2(e) */
        add_rows(&attend->dv, w->keys, w->kv_head, c.d_values, 1);
    } while (next_batch(w));
    store_chunk(w, &c);
}

static void backward_task(void *context, int64_t task, int thread) {
    attend_job *job = context;
    announce(job, task, thread);
    walk w = start_walk(job, task, thread);
    if (next_batch(&w)) backward_chunk_walk(&w, task);
    job->cpu->progress[thread].task = INT64_MAX;
}

static void attend_backward(rsp_cpu *cpu, const rsp_attend *attend) {
    for (int thread = 0; thread < rsp_pool_threads(cpu->pool); thread++)
        cpu->progress[thread].task = INT64_MAX;
    attend_job job = {0};
    rsp_pool_run(cpu->pool, plan_job(&job, cpu, attend, BACKWARD_CACHE_FLOATS), backward_task, &job);
}

#endif
