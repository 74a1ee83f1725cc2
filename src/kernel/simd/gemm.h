/* The GEMM. A task packs a block of b into panels that stay in the outer caches, and sweeps
 * rows of a across them. Only the depth is cut in a way that changes sums, and its cuts depend on it alone.
 */
#ifndef RSP_KERNEL_SIMD_GEMM_H
#define RSP_KERNEL_SIMD_GEMM_H

#include "kernel/simd/tile.h"

enum {
    BLOCK_DEPTH = 288,
    BLOCK_COLUMNS = 576,
    SWEEP_ROWS = 8, /* of b, packed side by side: enough for runs of whole lines on both ends */
    BAND_ROWS = 48, /* of a, fetched at once: whole tiles and whole cache lines */
    COLUMN_UNIT = 2 * LANES,
    FEWEST_TASK_ROWS = 192,
    AMPLE_TASK_ROWS = 1536,
};

typedef struct gemm_job {
    rsp_cpu *cpu;
    const rsp_gemm *gemm;
    int64_t row_parts, column_parts;
} gemm_job;

/* Part `part` of `parts`, cut at multiples of `unit`. */
static rsp_range part_of(int64_t total, int64_t unit, int64_t parts, int64_t part) {
    int64_t units = rsp_divide_up(total, unit);
    return (rsp_range){rsp_cut(units, parts, part) * unit,
                       rsp_min(rsp_cut(units, parts, part + 1) * unit, total)};
}

static const float *element(rsp_matrix matrix, int64_t row, int64_t column) {
    return matrix.data + row * matrix.row_stride + column * matrix.column_stride;
}

/* Panels of [depth][TILE_COLUMNS], one after the other. */
static void pack_panels(float *panels, rsp_matrix b, rsp_range depths, rsp_range columns) {
    int64_t depth = rsp_length(depths), width = rsp_length(columns);
    if (b.column_stride == 1) {
        for (int64_t first = 0; first < depth; first += SWEEP_ROWS) {
            for (int64_t j = 0; j < width; j += TILE_COLUMNS) {
                for (int64_t k = first; k < rsp_min(first + SWEEP_ROWS, depth); k++) {
                    const float *from = element(b, depths.start + k, columns.start + j);
                    if (k + SWEEP_ROWS < depth) __builtin_prefetch(from + SWEEP_ROWS * b.row_stride);
                    scale_row(panels + j * depth + k * TILE_COLUMNS, from, rsp_min(width - j, TILE_COLUMNS),
                              1);
                }
            }
        }
        return;
    }
    for (int64_t j = 0; j < width; j += TILE_COLUMNS) {
        if (width - j < TILE_COLUMNS)
            memset(panels + j * depth, 0, (size_t)depth * TILE_COLUMNS * sizeof *panels);
        transpose(panels + j * depth, TILE_COLUMNS, element(b, depths.start, columns.start + j),
                  b.column_stride, rsp_min(width - j, TILE_COLUMNS), depth);
    }
}

/* A band of a transposed a as strips of [depth][TILE_ROWS], each small enough for the first-level cache. */
static void pack_strips(float *strips, const rsp_gemm *band) {
    int64_t depth = band->depth, whole = band->rows / TILE_ROWS * TILE_ROWS;
    for (int64_t k = 0; k < depth; k++, strips += TILE_ROWS) {
        const float *column = element(band->a, 0, k);
        for (int64_t i = 0; i < whole; i += TILE_ROWS)
            memcpy(strips + i * depth, column + i, TILE_ROWS * sizeof *column);
        for (int64_t i = whole; i < band->rows; i++) strips[whole * depth + i - whole] = column[i];
    }
}

/* The band of a that follows this one, if any of the task's rows are left. */
static lookahead next_band(const rsp_gemm *band, int64_t rows_left) {
    int64_t rows = rsp_min(rows_left, BAND_ROWS), size = sizeof(float);
    if (rows <= 0) return (lookahead){0};
    const char *next = (const char *)element(band->a, BAND_ROWS, 0);
    return band->a.column_stride == 1
               ? (lookahead){{{next, band->a.row_stride * size, band->depth * size}}, 1, rows}
               : (lookahead){{{next, band->a.column_stride * size, rows * size}}, 1, band->depth};
}

/* Inlined into the loops around it, it loses the registers for its strides to theirs, and a tenth of its
 * speed. Attention's tiles are too shallow to gain from the call. */
static __attribute__((noinline)) void multiply_whole_tile(const rsp_gemm *part) {
    const rsp_gemm p = *part; /* a copy that no store can alias */
    UNROLL
    for (int64_t row = 0; row < TILE_ROWS; row++) {
        UNROLL
        for (int64_t at = 0; at < TILE_COLUMNS; at += LINE_FLOATS)
            __builtin_prefetch(p.c + row * p.c_stride + at, 1);
    }
    multiply_tile(&p, TILE_ROWS, TILE_VECTORS, p.a.data, p.b.data, p.c);
}

/* A tile whose last vector would reach past the end of c's rows. */
static void multiply_at_edge(rsp_gemm part) {
    float sums[TILE_ROWS][TILE_COLUMNS], *c = part.c;
    rsp_gemm inside = part;
    inside.c = sums[0], inside.c_stride = TILE_COLUMNS, inside.add = false;
    multiply(NULL, &inside);
    for (int64_t i = 0; i < part.rows; i++, c += part.c_stride)
        for (int64_t j = 0; j < part.columns; j++) c[j] = part.add ? sums[i][j] + c[j] : sums[i][j];
}

/* `band.b` is the packed panels, and the tiles' parts of a lie `strip_stride` apart. */
static void multiply_band(const rsp_gemm *band, int64_t strip_stride, lookahead *ahead) {
    rsp_gemm part = *band;
    for (int64_t i = 0; i < band->rows; i += TILE_ROWS) {
        part.rows = rsp_min(band->rows - i, TILE_ROWS);
        part.a.data = band->a.data + i / TILE_ROWS * strip_stride;
        for (int64_t j = 0; j < band->columns; j += TILE_COLUMNS) {
            part.columns = rsp_min(band->columns - j, TILE_COLUMNS);
            part.b.data = band->b.data + j * band->depth;
            part.c = band->c + i * band->c_stride + j;
            for (int twice = 0; twice < 2; twice++) look_ahead(ahead); /* a band has more lines than tiles */
            if (part.rows == TILE_ROWS && part.columns == TILE_COLUMNS)
                multiply_whole_tile(&part);
            else if (part.columns % LANES == 0)
                multiply(NULL, &part);
            else
                multiply_at_edge(part);
        }
    }
}

static void gemm_task(void *context, int64_t task, int thread) {
    const gemm_job *job = context;
    const rsp_gemm *p = job->gemm;
    rsp_range rows = part_of(p->rows, BAND_ROWS, job->row_parts, task / job->column_parts);
    rsp_range columns = part_of(p->columns, COLUMN_UNIT, job->column_parts, task % job->column_parts);
    float *strips = rsp_cpu_scratch(job->cpu, thread), *panels = strips + (int64_t)BLOCK_DEPTH * BAND_ROWS;
    int64_t depth_parts = rsp_max(rsp_divide_up(p->depth, BLOCK_DEPTH), 1);

    for (int64_t part = 0; part < depth_parts; part++) {
        rsp_range depths = part_of(p->depth, LINE_FLOATS, depth_parts, part);
        if (thread == 0 && job->cpu->poll) job->cpu->poll(job->cpu->poll_context);
        pack_panels(panels, p->b, depths, columns);
        for (int64_t row = rows.start; row < rows.end; row += BAND_ROWS) {
            rsp_gemm band = {.rows = rsp_min(rows.end - row, BAND_ROWS),
                             .columns = rsp_length(columns),
                             .depth = rsp_length(depths),
                             .a = {element(p->a, row, depths.start), p->a.row_stride, p->a.column_stride},
                             .b = rsp_row_major(panels, TILE_COLUMNS),
                             .c = p->c + row * p->c_stride + columns.start,
                             .c_stride = p->c_stride,
                             .add = p->add || part > 0};
            lookahead ahead = next_band(&band, rows.end - row - BAND_ROWS);
            int64_t strip_stride = TILE_ROWS * p->a.row_stride;
            if (p->a.column_stride != 1) {
                pack_strips(strips, &band);
                band.a = rsp_transposed(strips, TILE_ROWS), strip_stride = TILE_ROWS * band.depth;
            }
            multiply_band(&band, strip_stride, &ahead);
        }
    }
}

/* Tasks come in a multiple of the threads. Each part of the rows packs b again, so rows are cut only where
 * the columns are too few to share, or the rows so many that packing hardly counts. */
static void run_gemm(rsp_cpu *cpu, const rsp_gemm *gemm) {
    if (gemm->rows == 0 || gemm->columns == 0) return;
    int64_t threads = rsp_pool_threads(cpu->pool), blocks = rsp_divide_up(gemm->columns, BLOCK_COLUMNS);
    int64_t row_parts = rsp_clamp(gemm->rows / FEWEST_TASK_ROWS, 1, rsp_divide_up(threads, blocks));
    if (threads > 1 && gemm->rows >= threads * AMPLE_TASK_ROWS)
        row_parts = gemm->rows / AMPLE_TASK_ROWS / threads * threads;
    int64_t column_parts = rsp_round_up(blocks * row_parts, threads) / row_parts;
    gemm_job job = {cpu, gemm, row_parts, rsp_min(column_parts, rsp_divide_up(gemm->columns, COLUMN_UNIT))};
    rsp_pool_run(cpu->pool, job.row_parts * job.column_parts, gemm_task, &job);
}

#endif
