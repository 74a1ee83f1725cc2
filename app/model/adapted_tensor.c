/* Adds a LoRA or DoRA update to any part of a stored tensor. */
#include "model/adapted_tensor.h"

#include <math.h>

enum { CHUNK = 4096 };

rsp_status stored_check_shape(const stored_tensor *stored, tensor_shape wanted) {
    tensor_shape got = stored->shape;
    if (!stored->readable)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s: %s has type %.20s; F32, F16 and BF16 are supported",
                        stored->path, stored->name, stored->type_name);
    if (got.dims == wanted.dims && memcmp(got.sizes, wanted.sizes, (size_t)got.dims * sizeof *got.sizes) == 0)
        return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "%s: %s is %" PRId64 " by %" PRId64 " in %d dimensions, but config.json makes it %" PRId64
                    " by %" PRId64 " in %d",
                    stored->path, stored->name, got.sizes[0], got.dims > 1 ? got.sizes[1] : 1, got.dims,
                    wanted.sizes[0], wanted.dims > 1 ? wanted.sizes[1] : 1, wanted.dims);
}

static rsp_status load(const stored_tensor *from, float **values) {
    RSP_TRY(RSP_NEW(*values, from->elements));
    return safetensors_read(from, 0, from->elements, *values);
}

static rsp_status load_transposed(const stored_tensor *from, float **values) {
    int64_t rows = from->shape.sizes[0], columns = from->shape.sizes[1];
    float *stored;
    rsp_status status;
    RSP_TRY_OR_DONE(load(from, &stored));
    RSP_TRY_OR_DONE(RSP_NEW(*values, from->elements));
    for (int64_t i = 0; i < from->elements; i++) (*values)[i % columns * rows + i / columns] = stored[i];
done:
    free(stored);
    return status;
}

rsp_status adapted_add_lora(adapted_tensor *t, const stored_tensor *a, const stored_tensor *b, double scale,
                            bool is_transposed) {
    t->rank = a->shape.sizes[0], t->columns = t->stored->shape.sizes[1];
    t->scale = (float)scale, t->is_transposed = is_transposed;
    RSP_TRY(is_transposed ? load_transposed(a, &t->left) : load(b, &t->left));
    return is_transposed ? load_transposed(b, &t->right) : load(a, &t->right);
}

rsp_status adapted_add_vector(adapted_tensor *t, const stored_tensor *vector, double scale) {
    t->rank = 1, t->columns = vector->elements, t->scale = (float)scale;
    RSP_TRY(RSP_NEW(t->left, 1));
    t->left[0] = 1;
    return load(vector, &t->right);
}

static int64_t output_of(const adapted_tensor *t, int64_t element) {
    return t->is_transposed ? element % t->columns : element / t->columns;
}

rsp_status adapted_set_magnitudes(adapted_tensor *t, const stored_tensor *magnitudes) {
    double *squares;
    rsp_status status = RSP_OK;
    RSP_TRY(RSP_NEW(squares, magnitudes->elements));
    for (int64_t first = 0; first < t->stored->elements; first += CHUNK) {
        float values[CHUNK];
        rsp_range part = {first, rsp_min(first + CHUNK, t->stored->elements)};
        RSP_TRY_OR_DONE(adapted_read(t, part, values));
        for (int64_t i = 0; i < rsp_length(part); i++)
            squares[output_of(t, first + i)] += (double)values[i] * values[i];
    }
    RSP_TRY_OR_DONE(load(magnitudes, &t->gains));
    for (int64_t i = 0; i < magnitudes->elements; i++) t->gains[i] = (float)(t->gains[i] / sqrt(squares[i]));
done:
    free(squares);
    return status;
}

/* Adds the update to at most CHUNK elements of one row. Its terms are summed first, since they are far
 * smaller than the weights. */
static void add_update(const adapted_tensor *t, int64_t row, int64_t column, int64_t count, float *values) {
    float sums[CHUNK];
    memset(sums, 0, (size_t)count * sizeof *sums);
    for (int64_t k = 0; k < t->rank; k++) {
        float left = t->left[row * t->rank + k];
        const float *right = t->right + k * t->columns + column;
        for (int64_t i = 0; i < count; i++) sums[i] += left * right[i];
    }
    for (int64_t i = 0; i < count; i++) values[i] += t->scale * sums[i];
}

rsp_status adapted_read(const adapted_tensor *t, rsp_range part, float *values) {
    RSP_TRY(safetensors_read(t->stored, part.start, rsp_length(part), values));
    for (int64_t at = part.start, count; t->rank > 0 && at < part.end; at += count) {
        count = rsp_min(rsp_min(part.end - at, t->columns - at % t->columns), CHUNK);
        add_update(t, at / t->columns, at % t->columns, count, values + at - part.start);
    }
    for (int64_t at = part.start; t->gains && at < part.end; at++)
        values[at - part.start] *= t->gains[output_of(t, at)];
    return RSP_OK;
}

void adapted_free(adapted_tensor *t) {
    free(t->left);
    free(t->right);
    free(t->gains);
}
