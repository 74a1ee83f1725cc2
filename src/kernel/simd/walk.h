/* The order in which both directions of attention visit a mask.
 *
 * A task is a chunk of query rows for one head, held in panels of 64. It walks the keys that the chunk sees
 * in ascending row order, a batch at a time. A tile is what one block leaves of one panel and one batch:
 * empty ones are never formed. Scores are held transposed, a row for each key and a lane for each query,
 * so that the softmax needs no sum across lanes. */
#ifndef RSP_KERNEL_SIMD_WALK_H
#define RSP_KERNEL_SIMD_WALK_H

#include "kernel/simd/tile.h"

enum {
    PANEL = 64,
    PANEL_STRIDE = 80, /* spread(PANEL) */
    BATCH_KEYS = RSP_KEY_TILE,
    TILE_FLOATS = BATCH_KEYS * PANEL_STRIDE,
    MOST_CHUNK_ROWS = 512,
    ROWS_AHEAD = 6,
};

typedef struct attend_job {
    rsp_cpu *cpu;
    const rsp_attend *attend;
    rsp_range rows; /* that have any block */
    int64_t chunk_rows, chunks;
    _Atomic int64_t started;
} attend_job;

typedef struct walk {
    const attend_job *job;
    int thread;
    int64_t head, kv_head; /* in the arrays */
    rsp_range rows, blocks;
    rsp_range keys;       /* the current batch's rows */
    int64_t block, panel; /* where to look for the batch's next tile */
    lookahead ahead;
    float *free_scratch;
} walk;

typedef struct tile {
    rsp_block block;
    int64_t key, keys;  /* its keys in the batch */
    int64_t row, lanes; /* its queries in the chunk, widened to whole vectors */
    int64_t query;      /* the global index that lane 0 has, or would have if it were in the block */
    int64_t head;       /* the model's */
    lookahead *ahead;
} tile;

/* Chunks are as long as the cache allows, since each packs the keys again, but short enough that every thread
 * gets one. */
static int64_t plan_job(attend_job *job, rsp_cpu *cpu, const rsp_attend *attend, int64_t cache_floats) {
    if (attend->block_count == 0) return 0;
    job->cpu = cpu;
    job->attend = attend;
    job->rows = (rsp_range){attend->blocks[0].q_row, attend->blocks[attend->block_count - 1].rows_end};
    int64_t fitting = cache_floats / (attend->q.width + attend->v.width);
    int64_t sharing = rsp_length(job->rows) * attend->q.heads / 16;
    job->chunk_rows = rsp_clamp(rsp_min(fitting, sharing) / PANEL * PANEL, PANEL, MOST_CHUNK_ROWS);
    job->chunks = rsp_divide_up(rsp_length(job->rows), job->chunk_rows);
    return job->chunks * attend->q.heads;
}

static int64_t kv_head_of(const rsp_attend *attend, int64_t task) {
    int64_t head = attend->first_head + task % attend->q.heads;
    return head / attend->heads_per_kv - attend->first_head / attend->heads_per_kv;
}

/* Late rows come first: under a causal mask they are the long tasks. */
static walk start_walk(const attend_job *job, int64_t task, int thread) {
    const rsp_attend *attend = job->attend;
    int64_t start = job->rows.start + (job->chunks - 1 - task / attend->q.heads) * job->chunk_rows;
    rsp_range rows = {start, rsp_min(start + job->chunk_rows, job->rows.end)};
    return (walk){.job = job,
                  .thread = thread,
                  .head = task % attend->q.heads,
                  .kv_head = kv_head_of(attend, task),
                  .rows = rows,
                  .blocks = rsp_blocks_near(attend->blocks, attend->block_count, rows),
                  .free_scratch = rsp_cpu_scratch(job->cpu, thread)};
}

static float *take_scratch(walk *w, int64_t floats) {
    w->free_scratch += floats;
    return w->free_scratch - floats;
}

static void look_at_rows(walk *w, const rsp_array *array, int64_t row) {
    int64_t size = rsp_type_bytes(array->type);
    const char *first = rsp_array_at(array, row, w->kv_head);
    w->ahead.arrays[w->ahead.count].next = first;
    w->ahead.arrays[w->ahead.count].stride = array->token_stride * size;
    w->ahead.arrays[w->ahead.count++].bytes = array->width * size + (int64_t)((uintptr_t)first % 64);
}

/* During a batch: the keys that follow it, and in backward its own gradients. */
static void aim_ahead(walk *w, int64_t end) {
    const rsp_attend *attend = w->job->attend;
    int64_t rows = rsp_length(w->keys), following = rsp_min(w->keys.end, end - rows);
    w->ahead = (lookahead){.rows_left = rows};
    look_at_rows(w, &attend->k, following);
    look_at_rows(w, &attend->v, following);
    if (!attend->dk.data) return;
    look_at_rows(w, &attend->dk, w->keys.start);
    look_at_rows(w, &attend->dv, w->keys.start);
}

static bool next_batch(walk *w) {
    const rsp_cpu *cpu = w->job->cpu;
    if (w->thread == 0 && cpu->poll) cpu->poll(cpu->poll_context);
    rsp_range later = {w->keys.end, RSP_ALL_ROWS.end}, seen = {later.end, 0};
    int64_t end = later.end;
    for (int64_t i = w->blocks.start; i < w->blocks.end; i++) {
        const rsp_block *block = &w->job->attend->blocks[i];
        rsp_block part;
        if (!rsp_block_clip(block, w->rows, later, &part)) continue;
        end = rsp_min(end, block->tile.end ? block->tile.end : part.k_row + BATCH_KEYS);
        seen = (rsp_range){rsp_min(seen.start, part.k_row), rsp_max(seen.end, rsp_key_rows(&part).end)};
    }
    w->keys = (rsp_range){seen.start, rsp_min(end, seen.end)};
    w->block = w->blocks.start;
    w->panel = 0;
    if (seen.start < seen.end) aim_ahead(w, seen.end);
    return seen.start < seen.end;
}

static bool next_tile(walk *w, tile *next) {
    const rsp_attend *attend = w->job->attend;
    for (; w->block < w->blocks.end; w->block++, w->panel = 0) {
        rsp_block *part = &next->block;
        rsp_range rest = {w->rows.start + w->panel * PANEL, w->rows.end};
        if (!rsp_block_clip(&attend->blocks[w->block], rest, w->keys, part)) continue;
        w->panel = (part->q_row - w->rows.start) / PANEL + 1;
        rsp_block_clip(part, (rsp_range){0, w->rows.start + w->panel * PANEL}, w->keys, part);
        next->key = part->k_row - w->keys.start;
        next->keys = rsp_length(rsp_key_rows(part));
        next->row = (part->q_row - w->rows.start) / LANES * LANES;
        next->lanes = rsp_round_up(rsp_query_rows(part).end - w->rows.start, LANES) - next->row;
        next->query = part->slice.q0 - (part->q_row - w->rows.start - next->row);
        next->head = attend->first_head + w->head;
        next->ahead = &w->ahead;
        return true;
    }
    return false;
}

/* A chunk held transposed is a [width][PANEL_STRIDE] for each panel. This is where a row's lane starts. */
static int64_t lane_of(int64_t row, int64_t width) {
    return row / PANEL * width * PANEL_STRIDE + row % PANEL;
}

static int64_t panels_floats(const walk *w, int64_t width) {
    return rsp_divide_up(rsp_length(w->rows), PANEL) * width * PANEL_STRIDE;
}

/* Rows of one head share few cache sets, so some of those that came during the last batch have left again. */
INLINE void prefetch_row(const rsp_array *array, int64_t row, int64_t head) {
    const char *first = rsp_array_at(array, row, head);
    for (int64_t at = 0; at < array->width * rsp_type_bytes(array->type); at += 64)
        __builtin_prefetch(first + at);
}

/* Copies rows of one head as fp32 times `factor`, spread(width) apart. */
static void pack_rows(float *to, const rsp_array *from, rsp_range rows, int64_t head, float factor) {
    int64_t width = from->width, stride = spread(width);
    for (int64_t row = rows.start; row < rows.end; row++, to += stride) {
        const void *values = rsp_array_at(from, row, head);
        if (row + ROWS_AHEAD < rows.end) prefetch_row(from, row + ROWS_AHEAD, head);
        if (from->type != RSP_F32) {
            rsp_widen(to, values, from->type, width);
            if (factor == 1 && width % LANES == 0) continue;
            values = to;
        }
        scale_row(to, values, width, factor);
    }
}

/* Packs up to a panel of rows both ways: as rows, padded with zeros, and transposed. */
static void pack_panel(float *as_rows, float *panel, const rsp_array *from, rsp_range rows, int64_t head,
                       float factor) {
    int64_t count = rsp_length(rows), whole = rsp_round_up(count, LANES), stride = spread(from->width);
    pack_rows(as_rows, from, rows, head, factor);
    memset(as_rows + count * stride, 0, (size_t)((whole - count) * stride) * sizeof *as_rows);
    transpose(panel, PANEL_STRIDE, as_rows, stride, whole, from->width);
}

/* The rows of the panel that starts `row` rows into the chunk. */
static rsp_range panel_rows(const walk *w, int64_t row) {
    return (rsp_range){w->rows.start + row, rsp_min(w->rows.start + row + PANEL, w->rows.end)};
}

#endif
