/* RMSNorm and LayerNorm, with a warp for each row. Its later passes over the row find it in the cache. */
#include "gpu/vectors.cuh"

namespace {

/* A row as a norm sees it: (x - mean) scale. */
struct statistics {
    float mean, scale;
};

DEVICE statistics statistics_of(const matrix &x, int64_t row, int64_t first, const norm_weights &n) {
    const auto width = static_cast<float>(x.width);
    float sum = 0, squares = 0;
    for (int64_t column = first; n.bias && column < x.width; column += WARP_WIDTH)
        sum += total(load(x, row, column));
    const float mean = n.bias ? sum_over(WARP, sum) / width : 0;
    for (int64_t column = first; column < x.width; column += WARP_WIDTH) {
        const floats centred = load(x, row, column, mean) - mean;
        squares += total(centred * centred);
    }
    return {mean, 1 / sqrtf(sum_over(WARP, squares) / width + n.epsilon)};
}

DEVICE floats normed(const matrix &x, int64_t row, int64_t column, statistics s) {
    return (load(x, row, column) - s.mean) * s.scale;
}

} // namespace

void gpu_norm_forward(device *d, matrix out, matrix residual, matrix x, norm_weights n) {
    const matrix weight = matrix_of(n.weight, RSP_F32, 1, x.width),
                 bias = matrix_of(n.bias, RSP_F32, 1, x.width);
    for_each_row(d, x.rows, [=] __device__(int64_t row, int64_t first) {
        const statistics s = statistics_of(x, row, first, n);
        for (int64_t column = first; column < x.width; column += WARP_WIDTH)
            store(out, row, column,
                  normed(x, row, column, s) * load(weight, 0, column) + load(bias, 0, column) +
                      load(residual, row, column));
    });
}

/* With u = (x - mean) scale and g = d_out weight:  d_x = (g - u mean(g u)) scale, less mean(g) scale if
 * centred. */
void gpu_norm_backward(device *d, matrix d_x, matrix d_out, matrix x, norm_weights n) {
    const matrix weight = matrix_of(n.weight, RSP_F32, 1, x.width);
    for_each_row(d, x.rows, [=] __device__(int64_t row, int64_t first) {
        const statistics s = statistics_of(x, row, first, n);
        float g_u = 0, g_alone = 0;
        for (int64_t column = first; column < x.width; column += WARP_WIDTH) {
            const floats g = load(d_out, row, column) * load(weight, 0, column);
            g_u += total(g * normed(x, row, column, s)), g_alone += total(g);
        }
        const auto width = static_cast<float>(x.width);
        const float mean_g_u = sum_over(WARP, g_u) / width,
                    mean_g = n.bias ? sum_over(WARP, g_alone) / width : 0;
        for (int64_t column = first; column < x.width; column += WARP_WIDTH) {
            const floats gradient = load(d_out, row, column), u = normed(x, row, column, s);
            const floats g = gradient * load(weight, 0, column) - mean_g;
            store(d_x, row, column, load(d_x, row, column) + (g - u * mean_g_u) * s.scale);
            store(d_out, row, column, gradient * u);
        }
    });
}
