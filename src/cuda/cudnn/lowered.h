/* A pass as cuDNN takes it: each attention step's tiles as calls. Like planning, this is pure. */
#ifndef RSP_CUDA_CUDNN_LOWERED_H
#define RSP_CUDA_CUDNN_LOWERED_H

#include "cuda/cudnn/graph.h"
#include "cuda/tables.h"

typedef struct rsp_cudnn_call {
    rsp_cudnn_shape shape;
    rsp_lowered_rows queries, keys;
    int64_t tables[RSP_OPERANDS]; /* for the operands that are tables: their first byte */
    /* If not 0, the rank's heads do not fall into equal groups, and each gets a copy of its KV head. */
    int head_group, head_shift;
    const rsp_cudnn_graph *plan; /* the device's to fill in */
} rsp_cudnn_call;

typedef struct rsp_lowered {
    rsp_tables *tables;
    RSP_LIST(rsp_cudnn_call) calls;
    rsp_range *steps; /* each one's calls */
    /* Not 0 after an all-to-all, which brings d_out but not the outputs that go with it. */
    int64_t stand_in_bytes;
} rsp_lowered;

/* Adds to `tables`. `lowered` starts zeroed, and is to be freed also after a failure. */
rsp_status rsp_lower_pass(const rsp_plan *plan, const rsp_pass *pass, float scale, int capability,
                          rsp_tables *tables, rsp_lowered *lowered);
void rsp_lowered_free(rsp_lowered *lowered);

/* Adds the calls of an attention step. `like` has all but the tiles and their tables. */
rsp_status rsp_lower_attention(rsp_lowered *lowered, const rsp_pass *pass, const rsp_step *step,
                               const rsp_cudnn_call *like, int capability);

#endif
