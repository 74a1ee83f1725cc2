/* Looks rows up in a table, and adds their gradients to it without atomics. */
#include <stdlib.h>

#include "base/memory.h"
#include "gpu/vectors.cuh"

void gpu_take_rows(device *d, matrix out, matrix addend, matrix table, const int64_t *indices) {
    for (int64_t first = 0; first < out.rows; first += GPU_INDICES) {
        const matrix part = matrix_rows(out, first, rsp_min(out.rows - first, GPU_INDICES));
        const int64_t *own = queue_indices(d, indices + first, part.rows);
        for_each_vector(d, part, [=] __device__(int64_t row, int64_t column) {
            store(part, row, column, load(table, own[row], column) + load(addend, first + row, column));
        });
    }
}

namespace {

int ascending(const void *a, const void *b) {
    const int64_t x = *static_cast<const int64_t *>(a), y = *static_cast<const int64_t *>(b);
    return (x > y) - (x < y);
}

} // namespace

/* The host sorts the rows by their index, with a key that holds both. The first thread of each index sums its
 * rows. */
void gpu_add_rows(device *d, matrix table, matrix rows, const int64_t *indices, int64_t skipped) {
    auto *keys = static_cast<int64_t *>(rsp_allocate(rsp_min(rows.rows, GPU_INDICES), sizeof(int64_t)));
    if (!keys) rsp_keep(&queue_of(d)->failure, RSP_NO_MEMORY);
    for (int64_t first = 0; keys && first < rows.rows; first += GPU_INDICES) {
        const matrix part = matrix_rows(rows, first, rsp_min(rows.rows - first, GPU_INDICES));
        for (int64_t row = 0; row < part.rows; row++) keys[row] = indices[first + row] * GPU_INDICES + row;
        qsort(keys, static_cast<size_t>(part.rows), sizeof *keys, ascending);
        const int64_t *sorted = queue_indices(d, keys, part.rows);
        for_each_vector(d, part, [=] __device__(int64_t start, int64_t column) {
            const int64_t index = sorted[start] / GPU_INDICES;
            if (index == skipped || (start > 0 && sorted[start - 1] / GPU_INDICES == index)) return;
            floats sum = load(table, index, column);
            for (int64_t at = start; at < part.rows && sorted[at] / GPU_INDICES == index; at++)
                sum = sum + load(part, sorted[at] % GPU_INDICES, column);
            store(table, index, column, sum);
        });
    }
    free(keys);
}
