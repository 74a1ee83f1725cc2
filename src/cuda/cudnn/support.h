/* What cuDNN can do on each GPU. A capability is 90 for sm_90. */
#ifndef RSP_CUDA_CUDNN_SUPPORT_H
#define RSP_CUDA_CUDNN_SUPPORT_H

#include <ringspan/plan.h>

#include "base/integer.h"

/* Elsewhere, ragged backward takes no packed log-sum-exp, and a workspace as if each tile had all the rows.
 */
static inline bool rsp_takes_ragged(int capability) { return capability / 10 == 9 || capability / 10 == 10; }

/* Zeros behind a head change no result. Both sizes become one multiple of 16, or DeepSeek's pair. */
static inline rsp_shape rsp_pad_heads(rsp_shape shape, int capability) {
    if (rsp_takes_ragged(capability) && shape.dim > 128 && shape.dim <= 192 && shape.value_dim <= 128)
        shape.dim = 192, shape.value_dim = 128;
    else
        shape.dim = shape.value_dim = rsp_round_up(rsp_max(shape.dim, shape.value_dim), 16);
    return shape;
}

#endif
