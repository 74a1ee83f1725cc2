/* A tensor as kernels take it, on any device. */
#ifndef RSP_CORE_ARRAY_H
#define RSP_CORE_ARRAY_H

#include "base/half.h"

/* [tokens, heads, width], with strides in elements. */
typedef struct rsp_array {
    void *data;
    rsp_type type;
    int64_t tokens, heads, width;
    int64_t token_stride, head_stride;
} rsp_array;

RSP_INLINE void *rsp_array_at(const rsp_array *array, int64_t token, int64_t head) {
    return (char *)array->data +
           (token * array->token_stride + head * array->head_stride) * rsp_type_bytes(array->type);
}

RSP_INLINE rsp_array rsp_array_rows(rsp_array array, int64_t first, int64_t count) {
    array.data = rsp_array_at(&array, first, 0);
    array.tokens = count;
    return array;
}

#endif
