/* Multiplies matrices with cuBLASLt. Its matrices are column-major, so it gets out^T = b^T a^T, for which a
 * row-major matrix already is its own transpose. */
#include "gpu/gpu.h"

static rsp_status from_cublas(cublasStatus_t status, const char *function) {
    if (status == CUBLAS_STATUS_SUCCESS) return RSP_OK;
    return RSP_FAIL(status == CUBLAS_STATUS_ALLOC_FAILED ? RSP_NO_MEMORY : RSP_SYSTEM, "%s failed: %s",
                    function, cublasLtGetStatusString(status));
}

#define CUBLAS(function, ...) RSP_TRY(from_cublas(function(__VA_ARGS__), #function))

rsp_status gpu_start_cublas(gpu_device *gpu) {
    RSP_TRY(cublas_load());
    CUBLAS(cublasLtCreate, &gpu->cublas);
    return RSP_OK;
}

enum { A, B, C, D, OPERANDS };

typedef struct product {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layouts[OPERANDS];
    cublasLtMatmulPreferenceOpaque_t preference;
} product;

static uint32_t alignment_of(matrix x) {
    uint64_t bits = (uintptr_t)x.data | (uint64_t)(x.stride * rsp_type_bytes(x.type)) | GPU_ALIGNMENT;
    return (uint32_t)(bits & -bits);
}

/* A GEMM that is split along its depth sums its parts in fp32 and in order. */
static rsp_status describe(product *p, const matrix operands[OPERANDS], const void *bias) {
    static const cublasLtMatmulPreferenceAttributes_t ALIGNMENTS[OPERANDS] = {
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    const uint64_t workspace = GPU_SCRATCH_BYTES;
    const uint32_t scheme = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, epilogue = CUBLASLT_EPILOGUE_BIAS;
    CUBLAS(cublasLtMatmulDescInit, &p->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    CUBLAS(cublasLtMatmulPreferenceInit, &p->preference);
    CUBLAS(cublasLtMatmulPreferenceSetAttribute, &p->preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
           &workspace, sizeof workspace);
    CUBLAS(cublasLtMatmulPreferenceSetAttribute, &p->preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           &scheme, sizeof scheme);
    for (int i = 0; i < OPERANDS; i++) {
        matrix x = operands[i];
        const uint32_t alignment = alignment_of(x);
        const int32_t form = x.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
        CUBLAS(cublasLtMatrixLayoutInit, &p->layouts[i], x.type == RSP_F32 ? CUDA_R_32F : CUDA_R_16BF,
               (uint64_t)x.width, (uint64_t)x.rows, x.stride);
        CUBLAS(cublasLtMatmulPreferenceSetAttribute, &p->preference, ALIGNMENTS[i], &alignment,
               sizeof alignment);
        if (i <= B)
            CUBLAS(cublasLtMatmulDescSetAttribute, &p->operation,
                   i == A ? CUBLASLT_MATMUL_DESC_TRANSA : CUBLASLT_MATMUL_DESC_TRANSB, &form, sizeof form);
    }
    if (!bias) return RSP_OK;
    CUBLAS(cublasLtMatmulDescSetAttribute, &p->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
           sizeof epilogue);
    CUBLAS(cublasLtMatmulDescSetAttribute, &p->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias,
           sizeof bias);
    return RSP_OK;
}

/* cuBLASLt keeps a cache of its heuristic's answers. */
static rsp_status multiply(const gpu_device *gpu, const matrix x[OPERANDS], float beta, const void *bias) {
    const float alpha = 1;
    product p;
    cublasLtMatrixLayoutOpaque_t *as = p.layouts;
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    RSP_TRY(describe(&p, x, bias));
    CUBLAS(cublasLtMatmulAlgoGetHeuristic, gpu->cublas, &p.operation, as + A, as + B, as + C, as + D,
           &p.preference, 1, &best, &found);
    if (found == 0)
        return RSP_FAIL(RSP_UNSUPPORTED, "cuBLASLt has no kernel for a result of %" PRId64 " by %" PRId64,
                        x[D].rows, x[D].width);
    CUBLAS(cublasLtMatmul, gpu->cublas, &p.operation, &alpha, x[A].data, as + A, x[B].data, as + B, &beta,
           x[C].data, as + C, x[D].data, as + D, &best.algo, gpu->queue.scratch, GPU_SCRATCH_BYTES,
           gpu->queue.stream);
    return RSP_OK;
}

/* cuBLASLt takes no empty matrix. A GEMM without depth is a weight's gradient on no tokens, which adds
 * nothing. */
void gpu_gemm(device *d, matrix out, matrix a, matrix b, matrix addend, const void *bias) {
    rsp_failure *failure = &queue_of(d)->failure;
    if (failure->status != RSP_OK || a.rows == 0) return;
    const matrix operands[OPERANDS] = {b, a, addend.data ? addend : out, out};
    rsp_keep(failure, multiply(gpu_of(d), operands, addend.data ? 1 : 0, bias));
}
