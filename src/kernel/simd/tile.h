/* The register tile that attention and the dense GEMM share: 6 rows by TILE_VECTORS vectors of sums.
 * The left operand is broadcast an element at a time, so it may be transposed and have any size.
 * The right operand is read in whole vectors. */
#ifndef RSP_KERNEL_SIMD_TILE_H
#define RSP_KERNEL_SIMD_TILE_H

#include "base/vector/vector.h"
#include "kernel/kernel.h"

enum { TILE_ROWS = 6, TILE_COLUMNS = TILE_VECTORS * LANES, LINE_FLOATS = 16 };

/* A stride for rows of this width: an odd number of cache lines, so that a column meets every cache set. */
static inline int64_t spread(int64_t width) { return (rsp_divide_up(width, LINE_FLOATS) | 1) * LINE_FLOATS; }

/* Rows that will be needed soon and lie too far apart for the hardware prefetcher. One of each array is
 * prefetched before each register tile, so that memory works while the multipliers do. */
typedef struct lookahead {
    struct {
        const char *next;
        int64_t stride, bytes;
    } arrays[4];
    int64_t count, rows_left;
} lookahead;

INLINE void look_ahead(lookahead *ahead) {
    if (!ahead || ahead->rows_left <= 0) return;
    ahead->rows_left--;
    for (int i = 0; i < ahead->count; i++) {
        for (int64_t at = 0; at < ahead->arrays[i].bytes; at += 64)
            __builtin_prefetch(ahead->arrays[i].next + at, 0, 2);
        ahead->arrays[i].next += ahead->arrays[i].stride;
    }
}

INLINE void multiply_tile(const rsp_gemm *p, const int rows, const int vectors, const float *a,
                          const float *b, float *c) {
    const int64_t a_row = p->a.row_stride, a_step = p->a.column_stride, b_step = p->b.row_stride;
    const int64_t c_row = p->c_stride;
    vec sums[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < vectors; j++) sums[i][j] = vec_splat(0);
    }
    _Pragma("GCC unroll 2") for (int64_t left = p->depth; left > 0; left--, a += a_step, b += b_step) {
        vec columns[TILE_VECTORS];
        UNROLL
        for (int64_t j = 0; j < vectors; j++) columns[j] = vec_load(b + j * LANES);
        UNROLL
        for (int i = 0; i < rows; i++) {
            vec element = vec_splat(a[i * a_row]);
            UNROLL
            for (int j = 0; j < vectors; j++) sums[i][j] = vec_fma(element, columns[j], sums[i][j]);
        }
    }
    if (p->add) {
        UNROLL
        for (int i = 0; i < rows; i++) {
            UNROLL
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = vec_add(sums[i][j], vec_load(c + i * c_row + j * LANES));
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int64_t j = 0; j < vectors; j++) vec_store(c + i * c_row + j * LANES, sums[i][j]);
    }
}

/* One column of tiles. Rows that are left over go in tiles of 4, 2 and 1. */
INLINE void multiply_strip(const rsp_gemm *p, lookahead *ahead, const int vectors, const float *b, float *c) {
    int64_t row = 0;
    UNROLL
    for (int shrink = 0; shrink < 4; shrink++) {
        const int rows = shrink < 3 ? TILE_ROWS - 2 * shrink : 1;
        for (; p->rows - row >= rows; row += rows) {
            look_ahead(ahead);
            multiply_tile(p, rows, vectors, p->a.data + row * p->a.row_stride, b, c + row * p->c_stride);
        }
    }
}

/* A GEMM small enough for the cache. b is row-major, and the rows of b and c have room for whole vectors.
 * `ahead` may be NULL. */
static void multiply(lookahead *ahead, const rsp_gemm *gemm) {
    const rsp_gemm p = *gemm; /* a copy that no store can alias */
    for (int64_t column = 0; column < p.columns; column += TILE_COLUMNS) {
        int64_t vectors = rsp_min(rsp_divide_up(p.columns - column, LANES), TILE_VECTORS);
        UNROLL
        for (int known = 1; known <= TILE_VECTORS; known++) {
            if (vectors == known) multiply_strip(&p, ahead, known, p.b.data + column, p.c + column);
        }
    }
}

/* to[j][i] = from[i][j] for `rows` values of i and `columns` of j. */
static void transpose(float *to, int64_t to_stride, const float *from, int64_t from_stride, int64_t rows,
                      int64_t columns) {
    int64_t whole_rows = rows / LANES * LANES, whole_columns = columns / LANES * LANES;
    for (int64_t i = 0; i < whole_rows; i += LANES) {
        for (int64_t j = 0; j < whole_columns; j += LANES) {
            vec square[LANES];
            UNROLL
            for (int n = 0; n < LANES; n++) square[n] = vec_load(from + (i + n) * from_stride + j);
            vec_transpose(square);
            UNROLL
            for (int n = 0; n < LANES; n++) vec_store(to + (j + n) * to_stride + i, square[n]);
        }
    }
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[j * to_stride + i] = from[i * from_stride + j];
}

/* to = factor from, and zeros to the end of the last vector. */
INLINE void scale_row(float *to, const float *from, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store(to + i, vec_mul(vec_get(from + i, count - i), vec_splat(factor)));
}

/* to += factor from */
INLINE void add_row(float *to, const float *from, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_put(to + i, count - i,
                vec_fma(vec_get(from + i, count - i), vec_splat(factor), vec_get(to + i, count - i)));
}

#endif
