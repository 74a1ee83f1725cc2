/* Declares a stored tensor together with what an adapter does to it. They are merged in fp32 as the tensor is
 * read, so any part can be read alone, with the same bits however the tensor is sharded. */
#ifndef APP_MODEL_ADAPTED_TENSOR_H
#define APP_MODEL_ADAPTED_TENSOR_H

#include "base/range.h"
#include "formats/safetensors.h"

/* Its value is (stored + scale * left * right) * gains. Without an adapter, every field but `stored` is 0. */
typedef struct adapted_tensor {
    const stored_tensor *stored;
    int64_t rank, columns;
    float scale;
    float *left, *right; /* [rows, rank] and [rank, columns] */
    bool is_transposed;  /* its columns are the module's outputs */
    float *gains;        /* DoRA's, by output */
} adapted_tensor;

/* Also fails for a type that cannot be read. */
rsp_status stored_check_shape(const stored_tensor *stored, tensor_shape wanted);

/* LoRA's A is [rank, inputs], and B is [outputs, rank]. */
rsp_status adapted_add_lora(adapted_tensor *t, const stored_tensor *a, const stored_tensor *b, double scale,
                            bool is_transposed);

/* Adds the bias of LoRA's B to a bias. */
rsp_status adapted_add_vector(adapted_tensor *t, const stored_tensor *vector, double scale);

/* DoRA scales the weights of each output to this norm. Reads the whole tensor. */
rsp_status adapted_set_magnitudes(adapted_tensor *t, const stored_tensor *magnitudes);

/* Threads may call it at once. */
rsp_status adapted_read(const adapted_tensor *t, rsp_range part, float *values);
void adapted_free(adapted_tensor *t);

#endif
