/* cuBLASLt's GEMM as a plain loop, which refuses what its documentation does. The heuristic's kernel needs
 * all the alignment and workspace that the caller has promised, and leaves NaN in the workspace. */
#include <cublasLt.h>
#include <string.h>

#include "base/half.h"
#include "base/integer.h"
#include "emulator/streams.h"
#include "support/numbers.h"

enum { A, B, C, D, OPERANDS, LANES = 16 };

struct cublasLtContext {
    int gpu, calls;
};

typedef struct product {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layouts[OPERANDS];
    const void *data[OPERANDS];
    float alpha, beta;
    void *workspace;
    bool hangs;
} product;

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_EXECUTION_FAILED ? "a planted error" : "a misuse";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    lock_device();
    *handle = kept(sizeof **handle), (*handle)->gpu = current_gpu, alive++;
    unlock_device();
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    lock_device();
    handle->gpu = -1, alive--;
    unlock_device();
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t invalid_unless(bool is_valid) {
    return is_valid ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasLtMatrixLayoutInit(cublasLtMatrixLayout_t layout, cudaDataType type, uint64_t rows,
                                        uint64_t columns, int64_t stride) {
    *layout = (cublasLtMatrixLayoutOpaque_t){type, (int64_t)rows, (int64_t)columns, stride};
    return invalid_unless(rows - 1 < INT32_MAX && columns - 1 < INT32_MAX && stride >= layout->rows);
}

cublasStatus_t cublasLtMatmulDescInit(cublasLtMatmulDesc_t operation, cublasComputeType_t compute,
                                      cudaDataType scale) {
    *operation = (cublasLtMatmulDescOpaque_t){0};
    return invalid_unless(compute == CUBLAS_COMPUTE_32F && scale == CUDA_R_32F);
}

cublasStatus_t cublasLtMatmulPreferenceInit(cublasLtMatmulPreference_t preference) {
    *preference = (cublasLtMatmulPreferenceOpaque_t){{256, 256, 256, 256, 7, 0}};
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t set(uint64_t *attribute, bool is_long, const void *value, size_t bytes) {
    if (bytes != (is_long ? 8 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
    return *attribute = 0, memcpy(attribute, value, bytes), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute, const void *value,
                                              size_t bytes) {
    return set(&operation->values[attribute], attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
    return set(&preference->values[attribute], attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, value,
               bytes);
}

/* Whether an operand's depth runs along its columns, and so is contiguous. */
static bool is_deep_first(const product *p, int which) {
    return (p->operation.values[which] == CUBLAS_OP_T) == (which == A);
}

static int64_t depth_of(const product *p, int which) {
    return is_deep_first(p, which) ? p->layouts[which].rows : p->layouts[which].columns;
}

static int64_t breadth_of(const product *p, int which) {
    return is_deep_first(p, which) ? p->layouts[which].columns : p->layouts[which].rows;
}

static const uint16_t *bias_of(const product *p) {
    const uint16_t *bias;
    memcpy((void *)&bias, &p->operation.values[CUBLASLT_MATMUL_DESC_BIAS_POINTER], sizeof bias);
    return p->operation.values[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS ? bias : NULL;
}

/* A bias has the type of D, and the emulator knows only one in bf16. */
static cublasStatus_t check_sizes(cublasLtHandle_t handle, const product *p) {
    const cublasLtMatrixLayoutOpaque_t *as = p->layouts;
    if (as[A].type != CUDA_R_16BF || as[B].type != CUDA_R_16BF || as[C].type != as[D].type ||
        (bias_of(p) && as[D].type != CUDA_R_16BF))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    return invalid_unless(handle->gpu == current_gpu && depth_of(p, A) == depth_of(p, B) &&
                          as[D].rows == breadth_of(p, A) && as[D].columns == breadth_of(p, B) &&
                          as[C].rows == as[D].rows && as[C].columns == as[D].columns);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *found) {
    if (wanted < 1) return CUBLAS_STATUS_INVALID_VALUE;
    results->algo = *preference, *found = 1;
    return check_sizes(handle, &(product){*operation, .layouts = {*a, *b, *c, *d}});
}

static float element(const product *p, int which, int64_t row, int64_t column) {
    int64_t at = column * p->layouts[which].stride + row;
    return p->layouts[which].type == CUDA_R_32F ? ((const float *)p->data[which])[at]
                                                : rsp_from_bf16(((const uint16_t *)p->data[which])[at]);
}

/* As [breadth, depth], padded with zeros. */
static float *unpacked(const product *p, int which, int64_t depth) {
    float *all = zeros(breadth_of(p, which) * depth, sizeof *all);
    for (int64_t i = 0; i < breadth_of(p, which); i++)
        for (int64_t k = 0; k < depth_of(p, which); k++)
            all[i * depth + k] = is_deep_first(p, which) ? element(p, which, k, i) : element(p, which, i, k);
    return all;
}

static float dot(const float *a, const float *b, int64_t depth) {
    float sums[LANES] = {0}, sum = 0;
    for (int64_t k = 0; k < depth; k += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[k + lane] * b[k + lane];
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

static bool attempt_product(void *argument, bool force) {
    const product *p = argument;
    const cublasLtMatrixLayoutOpaque_t *out = &p->layouts[D];
    (void)force;
    if (p->hangs) return false;
    int64_t depth = rsp_round_up(depth_of(p, A), LANES);
    float *a = unpacked(p, A, depth), *b = unpacked(p, B, depth);
    for (int64_t row = 0; row < out->rows; row++) {
        for (int64_t column = 0; column < out->columns; column++) {
            float x = p->alpha * dot(a + row * depth, b + column * depth, depth) +
                      (p->beta != 0 ? p->beta * element(p, C, row, column) : 0) +
                      (bias_of(p) ? rsp_from_bf16(bias_of(p)[row]) : 0);
            char *to = (char *)p->data[D] + (column * out->stride + row) * out->type;
            rsp_narrow(to, out->type == CUDA_R_32F ? RSP_F32 : RSP_BF16, &x, 1);
        }
    }
    free(a), free(b);
    memset(p->workspace, 0xff, 4096);
    return true;
}

static int64_t extent_of(const product *p, int which) {
    const cublasLtMatrixLayoutOpaque_t *as = &p->layouts[which];
    return ((as->columns - 1) * as->stride + as->rows) * as->type;
}

static bool overlaps_result(const product *p, int which) {
    uintptr_t start = (uintptr_t)p->data[which], result = (uintptr_t)p->data[D];
    return start < result + extent_of(p, D) && result < start + extent_of(p, which);
}

/* Only C may be D, and then with its layout. */
static bool has_valid_memory(const product *p, const cublasLtMatmulAlgo_t *algo, size_t workspace_bytes) {
    bool is_in_place = p->data[C] == p->data[D] && p->layouts[C].stride == p->layouts[D].stride;
    lock_device();
    bool is_valid = (uintptr_t)p->workspace % 256 == 0 &&
                    gpu_of(p->workspace, (int64_t)workspace_bytes) == current_gpu &&
                    workspace_bytes >= algo->values[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] &&
                    (!bias_of(p) || gpu_of(bias_of(p), 2 * p->layouts[D].rows) == current_gpu);
    for (int i = 0; i < OPERANDS; i++)
        is_valid &= gpu_of(p->data[i], extent_of(p, i)) == current_gpu &&
                    (uintptr_t)p->data[i] % algo->values[i] == 0 &&
                    (i == D || (i == C && is_in_place) || !overlaps_result(p, i));
    unlock_device();
    return is_valid;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algo, void *workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
    int number = current_gpu == 1 ? ++handle->calls : -1;
    const product p = {*operation,
                       {*a_layout, *b_layout, *c_layout, *d_layout},
                       {a, b, c, d},
                       *(const float *)alpha,
                       *(const float *)beta,
                       workspace,
                       number == settings.hanging_gemm};
    cublasStatus_t status = check_sizes(handle, &p);
    if (status != CUBLAS_STATUS_SUCCESS) return status;
    if (number == settings.failing_gemm) return CUBLAS_STATUS_EXECUTION_FAILED;
    return invalid_unless(has_valid_memory(&p, algo, workspace_bytes) &&
                          submit(stream, attempt_product, &p, sizeof p) == cudaSuccess);
}
