/* What reading and writing safetensors share. */
#ifndef APP_IO_SAFETENSORS_FORMAT_H
#define APP_IO_SAFETENSORS_FORMAT_H

#include "io/safetensors.h"

enum { LENGTH_BYTES = 8, CHUNK_ELEMENTS = 8192 };

static const char *const TYPE_NAMES[] = {[RSP_F32] = "F32", [RSP_BF16] = "BF16", [RSP_F16] = "F16"};
static const char METADATA[] = "__metadata__", STEP[] = "ringspan_step";

static inline bool count_elements(const tensor_shape *shape, int64_t *elements) {
    *elements = 1;
    for (int i = 0; i < shape->dims; i++)
        if (shape->sizes[i] < 0 || __builtin_mul_overflow(*elements, shape->sizes[i], elements)) return false;
    return *elements <= INT64_MAX / (int64_t)sizeof(float);
}

#endif
