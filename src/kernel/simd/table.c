/* The one translation unit of the kernels, compiled once for each instruction set. */
#include "kernel/simd/backward.h"
#include "kernel/simd/forward.h"
#include "kernel/simd/gemm.h"
#include "kernel/simd/rows.h"
#include "kernel/simd/softmax.h"

const rsp_kernels FOR_THIS_ISA(rsp_kernels) = {
    .gemm = run_gemm,
    .attend_forward = attend_forward,
    .attend_backward = attend_backward,
    .finish_forward = finish_forward,
    .prepare_backward = prepare_backward,
    .sink_gradient = sink_gradient,
    .copy = copy_array,
    .add = add_array,
    .clear = clear_array,
    .softmax_forward = softmax_forward,
    .softmax_backward = softmax_backward,
};
