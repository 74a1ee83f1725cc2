/* Sums over many rows. Each is a tree with a launch for every level, so its order is fixed. */
#include "gpu/vectors.cuh"

namespace {

constexpr int64_t RUN = 32; /* terms that a thread sums */

/* Row r of `out` gets the sum of each row that is r modulo their count. Folds are added too. */
void sum_rows(device *d, matrix out, matrix addend, matrix terms, int64_t folds) {
    for_each_vector(d, out, [=] __device__(int64_t row, int64_t column) {
        floats sum = {};
        for (int64_t at = row; at < terms.rows; at += out.rows)
            for (int64_t fold = 0; fold < folds; fold++)
                sum = sum + load(terms, at, fold * out.width + column);
        store(out, row, column, sum + load(addend, row, column));
    });
}

} // namespace

/* The levels take turns in the two halves of the scratch memory. */
void gpu_add_folded_sums(device *d, float *sums, matrix terms, int64_t folds) {
    constexpr int64_t HALF_BYTES = GPU_SCRATCH_BYTES / 2;
    const matrix out = matrix_of(sums, RSP_F32, 1, terms.width / folds);
    for (int64_t level = 0; terms.rows > rsp_max(RUN / folds, 1); level++) {
        matrix partial = matrix_of(queue_of(d)->scratch + level % 2 * HALF_BYTES, RSP_F32, 1, terms.width);
        partial.stride = rsp_round_up(partial.width, WIDE);
        partial.rows = rsp_min(rsp_divide_up(terms.rows, RUN), HALF_BYTES / matrix_bytes(partial));
        sum_rows(d, partial, NO_MATRIX, terms, 1);
        terms = partial;
    }
    sum_rows(d, out, out, terms, folds);
}

void gpu_add_column_sums(device *d, float *sums, matrix terms) { gpu_add_folded_sums(d, sums, terms, 1); }

void gpu_sum_squares(device *d, double *sum, const float *values, int64_t count) {
    constexpr int64_t MOST_THREADS = 1 << 18;
    const matrix all = matrix_of(values, RSP_F32, 1, count);
    int64_t threads = rsp_clamp(rsp_divide_up(count, RUN * WIDE), 2, MOST_THREADS);
    auto *level = reinterpret_cast<double *>(queue_of(d)->scratch);
    for_each(d, 1, threads, [=] __device__(int64_t row, int64_t thread) {
        double own = 0;
        for (int64_t column = thread * WIDE; column < count; column += threads * WIDE) {
            const floats x = load(all, row, column);
            own += total(x * x);
        }
        level[thread] = own;
    });
    while (threads > 1) {
        const int64_t terms = threads;
        const double *before = level;
        threads = rsp_divide_up(terms, RUN), level = threads > 1 ? level + terms : sum;
        for_each(d, 1, threads, [=] __device__(int64_t /* row */, int64_t thread) {
            double own = 0;
            for (int64_t at = thread; at < terms; at += threads) own += before[at];
            level[thread] = own;
        });
    }
}
