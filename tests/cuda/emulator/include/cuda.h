/* The one function of CUDA's driver that ringspan calls, declared for the emulator. */
#ifndef EMULATED_CUDA_H
#define EMULATED_CUDA_H

#include <ringspan/base.h>

RSP_BEGIN_DECLARATIONS

typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef enum { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE } CUresult;

enum { CU_TENSOR_MAP_DATA_TYPE_UINT16 = 2, CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 4 }; /* their sizes */
enum {
    CU_TENSOR_MAP_INTERLEAVE_NONE,
    CU_TENSOR_MAP_SWIZZLE_128B,
    CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
};

/* Of three dimensions, from the innermost on. Strides are in bytes. */
typedef struct CUtensorMap {
    char *data;
    int64_t sizes[3], strides[3], box_rows;
} CUtensorMap;

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, int type, cuuint32_t rank, void *data,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, int interleave, int swizzle, int promotion,
                                int fill);

RSP_END_DECLARATIONS
#endif
