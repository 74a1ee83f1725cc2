/* The part of NCCL that ringspan and its tests call, declared for the emulator. */
#ifndef EMULATED_NCCL_H
#define EMULATED_NCCL_H

#include <cuda_runtime_api.h>

typedef struct ncclComm *ncclComm_t;
typedef enum { ncclUint8 = 1, ncclBfloat16 = 2, ncclFloat32 = 4 } ncclDataType_t; /* their sizes */
typedef enum { ncclSum } ncclRedOp_t;
typedef struct {
    ncclComm_t *world; /* in its maker's process */
    int64_t process;
} ncclUniqueId;
typedef enum {
    ncclSuccess,
    ncclInternalError,
    ncclInvalidArgument,
    ncclInvalidUsage,
    ncclRemoteError,
    ncclInProgress
} ncclResult_t;

ncclResult_t ncclCommInitAll(ncclComm_t *communicators, int degree, const int *gpus);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *communicator, int degree, ncclUniqueId id, int rank);
ncclResult_t ncclCommAbort(ncclComm_t communicator);
ncclResult_t ncclCommDestroy(ncclComm_t communicator);
ncclResult_t ncclCommCount(ncclComm_t communicator, int *degree);
ncclResult_t ncclCommUserRank(ncclComm_t communicator, int *rank);
ncclResult_t ncclCommCuDevice(ncclComm_t communicator, int *gpu);
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error);
const char *ncclGetErrorString(ncclResult_t result);
const char *ncclGetLastError(ncclComm_t communicator);

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream);
ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream);
ncclResult_t ncclAllGather(const void *own, void *whole, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void *whole, void *own, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream);

#endif
