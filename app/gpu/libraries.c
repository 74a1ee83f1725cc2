/* Stands in for cuBLASLt and NCCL, and loads each when it is first needed. So the one binary also runs where
 * they are missing, and a run on CPUs does without the 150 MiB that they take. */
#include <dlfcn.h>

#include "gpu/gpu.h"

static void *_Atomic cublas, *_Atomic nccl;

static rsp_status load(void *_Atomic *library, const char *name) {
    *library = dlopen(name, RTLD_NOW);
    return *library ? RSP_OK : RSP_FAIL(RSP_UNSUPPORTED, "%s; add its folder to LD_LIBRARY_PATH", dlerror());
}

#define QUOTED(number) #number
#define AS_TEXT(macro) QUOTED(macro)

rsp_status cublas_load(void) { return load(&cublas, "libcublasLt.so." AS_TEXT(CUBLAS_VER_MAJOR)); }
rsp_status nccl_load(void) { return load(&nccl, "libnccl.so." AS_TEXT(NCCL_MAJOR)); }

/* The parameters are named a, b, c and so on. */
#define FORWARD(library, type, name, parameters, ...)                  \
    type name parameters {                                             \
        static __typeof__(name) *_Atomic found;                        \
        if (!found) found = (__typeof__(name) *)dlsym(library, #name); \
        return found(__VA_ARGS__);                                     \
    }
#define IN_CUBLAS(...) FORWARD(cublas, cublasStatus_t, __VA_ARGS__)
#define IN_NCCL(...) FORWARD(nccl, ncclResult_t, __VA_ARGS__)

typedef cublasLtMatrixLayout_t layout;
ncclResult_t ncclGroupStart(void), ncclGroupEnd(void); /* nccl.h has no prototypes for these */

/* clang-format off */
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
FORWARD(cublas, const char *, cublasLtGetStatusString, (cublasStatus_t a), a)
IN_CUBLAS(cublasLtCreate, (cublasLtHandle_t *a), a)
IN_CUBLAS(cublasLtDestroy, (cublasLtHandle_t a), a)
IN_CUBLAS(cublasLtMatrixLayoutInit_internal, (layout a, size_t b, cudaDataType c, uint64_t d, uint64_t e, int64_t f),
          a, b, c, d, e, f)
IN_CUBLAS(cublasLtMatmulDescInit_internal, (cublasLtMatmulDesc_t a, size_t b, cublasComputeType_t c, cudaDataType d),
          a, b, c, d)
IN_CUBLAS(cublasLtMatmulPreferenceInit_internal, (cublasLtMatmulPreference_t a, size_t b), a, b)
IN_CUBLAS(cublasLtMatmulDescSetAttribute,
          (cublasLtMatmulDesc_t a, cublasLtMatmulDescAttributes_t b, const void *c, size_t d), a, b, c, d)
IN_CUBLAS(cublasLtMatmulPreferenceSetAttribute,
          (cublasLtMatmulPreference_t a, cublasLtMatmulPreferenceAttributes_t b, const void *c, size_t d), a, b, c, d)
IN_CUBLAS(cublasLtMatmulAlgoGetHeuristic,
          (cublasLtHandle_t a, cublasLtMatmulDesc_t b, layout c, layout d, layout e, layout f,
           cublasLtMatmulPreference_t g, int h, cublasLtMatmulHeuristicResult_t i[], int *j),
          a, b, c, d, e, f, g, h, i, j)
IN_CUBLAS(cublasLtMatmul,
          (cublasLtHandle_t a, cublasLtMatmulDesc_t b, const void *c, const void *d, layout e, const void *f, layout g,
           const void *h, const void *i, layout j, void *k, layout l, const cublasLtMatmulAlgo_t *m, void *n, size_t o,
           cudaStream_t p),
          a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)

FORWARD(nccl, const char *, ncclGetErrorString, (ncclResult_t a), a)
FORWARD(nccl, const char *, ncclGetLastError, (ncclComm_t a), a)
IN_NCCL(ncclGetUniqueId, (ncclUniqueId *a), a)
IN_NCCL(ncclCommInitRank, (ncclComm_t *a, int b, ncclUniqueId c, int d), a, b, c, d)
IN_NCCL(ncclCommAbort, (ncclComm_t a), a)
IN_NCCL(ncclCommDestroy, (ncclComm_t a), a)
IN_NCCL(ncclCommCount, (ncclComm_t a, int *b), a, b)
IN_NCCL(ncclCommUserRank, (ncclComm_t a, int *b), a, b)
IN_NCCL(ncclCommCuDevice, (ncclComm_t a, int *b), a, b)
IN_NCCL(ncclCommGetAsyncError, (ncclComm_t a, ncclResult_t *b), a, b)
IN_NCCL(ncclGroupStart, (void), )
IN_NCCL(ncclGroupEnd, (void), )
IN_NCCL(ncclSend, (const void *a, size_t b, ncclDataType_t c, int d, ncclComm_t e, cudaStream_t f), a, b, c, d, e, f)
IN_NCCL(ncclRecv, (void *a, size_t b, ncclDataType_t c, int d, ncclComm_t e, cudaStream_t f), a, b, c, d, e, f)
IN_NCCL(ncclAllGather, (const void *a, void *b, size_t c, ncclDataType_t d, ncclComm_t e, cudaStream_t f),
        a, b, c, d, e, f)
IN_NCCL(ncclReduceScatter,
        (const void *a, void *b, size_t c, ncclDataType_t d, ncclRedOp_t e, ncclComm_t f, cudaStream_t g),
        a, b, c, d, e, f, g)
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
/* clang-format on */
