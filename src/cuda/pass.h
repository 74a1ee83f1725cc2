/* One direction of a plan, made ready for one kernel. Making it is pure. */
#ifndef RSP_CUDA_PASS_H
#define RSP_CUDA_PASS_H

#include "cuda/gpu.h"
#include "cuda/tables.h"
#include "plan/work_list.h"

typedef struct rsp_gpu_step {
    rsp_lowered_rows runs;
    const rsp_launch *launch; /* NULL unless one starts here */
} rsp_gpu_step;

typedef struct rsp_gpu_pass {
    const rsp_gpu_kernel *kernel;
    rsp_gpu_step *steps;
    const rsp_step *finish; /* which has forward's results */
    rsp_tables tables;
    /* Of the work lists: the launches, and where each of the others starts in the tables. */
    rsp_launch *launches;
    int64_t launch_count, items, strips, bitmaps, indices, visits;
    bool has_unvisited_queries;
} rsp_gpu_pass;

/* With no `kernel` it has no work lists. `made` starts zeroed, and is to be freed also after a failure. */
rsp_status rsp_gpu_pass_create(const rsp_pass *pass, const rsp_gpu_kernel *kernel, rsp_gpu_pass *made);
void rsp_gpu_pass_free(rsp_gpu_pass *pass);

#endif
