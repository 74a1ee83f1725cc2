/* The kernels in which an element depends on no other: copies, activations, dropout and AdamW. */
#include "base/dropout.h"
#include "gpu/vectors.cuh"

void gpu_copy(device *d, matrix out, matrix x) {
    for_each_vector(d, out, [=] __device__(int64_t row, int64_t column) {
        store(out, row, column, load(x, row, column));
    });
}

void gpu_add(device *d, float *to, const float *from, int64_t count) {
    const matrix sums = matrix_of(to, RSP_F32, 1, count), terms = matrix_of(from, RSP_F32, 1, count);
    for_each_vector(d, sums, [=] __device__(int64_t row, int64_t column) {
        store(sums, row, column, load(sums, row, column) + load(terms, row, column));
    });
}

namespace {

/* Each activation is x times a factor that rises from 0 to 1. */
struct factor {
    float value, slope;
};

DEVICE factor sigmoid_of(float x) {
    const float value = __fdividef(1, 1 + expf(-x));
    return {value, value * (1 - value)};
}

DEVICE factor factor_of(activation kind, float x) {
    constexpr float HALF_ROOT_2 = 0.70710678F, DENSITY = 0.39894228F, LINEAR = 4 * DENSITY,
                    CUBIC = 0.044715F * LINEAR;
    if (kind == SWIGLU) return sigmoid_of(x);
    if (kind == GELU) return {(1 + erff(x * HALF_ROOT_2)) / 2, DENSITY * expf(-x * x / 2)};
    const factor s = sigmoid_of(x * (LINEAR + CUBIC * x * x)); /* (1 + tanh(u)) / 2 = sigmoid(2u) */
    return {s.value, s.slope * (LINEAR + 3 * CUBIC * x * x)};
}

/* What a gate scales. Without one, it loads as ones. */
matrix gated_part(activation kind, matrix up) {
    return kind == SWIGLU ? matrix_columns(up, up.width / 2, up.width / 2) : NO_MATRIX;
}

} // namespace

void gpu_activate_forward(device *d, activation kind, matrix out, matrix up) {
    const matrix gates = matrix_columns(up, 0, out.width), gated = gated_part(kind, up);
    for_each_vector(d, out, [=] __device__(int64_t row, int64_t column) {
        const floats x = load(gates, row, column);
        floats y = load(gated, row, column, 1);
        EACH(i) y[i] *= x[i] * factor_of(kind, x[i]).value;
        store(out, row, column, y);
    });
}

void gpu_activate_backward(device *d, activation kind, matrix d_out, matrix up) {
    const matrix gates = matrix_columns(up, 0, d_out.width), gated = gated_part(kind, up);
    for_each_vector(d, d_out, [=] __device__(int64_t row, int64_t column) {
        const floats x = load(gates, row, column), y = load(gated, row, column, 1),
                     gradient = load(d_out, row, column);
        floats value, slope;
        EACH(i) {
            const factor f = factor_of(kind, x[i]);
            value[i] = x[i] * f.value, slope[i] = f.value + x[i] * f.slope;
        }
        store(gates, row, column, gradient * y * slope);
        if (gated.data) store(gated, row, column, gradient * value);
        store(d_out, row, column, value * y);
    });
}

void gpu_drop(device *d, matrix out, matrix residual, matrix x, dropout_mask mask) {
    const uint32_t threshold = rsp_dropout_threshold(mask.probability);
    const float kept = 1 / (1 - mask.probability);
    for_each_vector(d, out, [=] __device__(int64_t row, int64_t column) {
        const uint64_t stream = rsp_dropout_stream(mask.seed, 0, mask.indices[row]);
        const auto low = static_cast<uint32_t>(stream), high = static_cast<uint32_t>(stream >> 32);
        floats y = load(x, row, column);
        EACH(i) y[i] *= rsp_dropout_draw(low, high, static_cast<uint32_t>(column + i)) < threshold ? 0 : kept;
        store(out, row, column, y + load(residual, row, column));
    });
}

void gpu_adamw(device *d, adamw_arrays a, adamw_step step) {
    for_each_vector(d, a.values, [=] __device__(int64_t row, int64_t column) {
        const floats gradient = load(a.gradients, row, column) * step.gradient_scale;
        const floats first = load(a.first, row, column) * step.beta1 + gradient * step.rest1;
        const floats second = load(a.second, row, column) * step.beta2 + gradient * gradient * step.rest2;
        floats values = load(a.values, row, column) * step.kept;
        EACH(i)
        values[i] -= step.step_size * (first[i] / (sqrtf(second[i]) * step.second_scale + step.epsilon));
        store(a.first, row, column, first);
        store(a.second, row, column, second);
        store(a.values, row, column, values);
        store(a.rounded, row, column, values);
    });
}
