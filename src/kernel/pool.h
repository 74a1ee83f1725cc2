/* A rank's threads. The thread that calls rsp_pool_run is thread 0 and works beside the others. */
#ifndef RSP_KERNEL_POOL_H
#define RSP_KERNEL_POOL_H

#include <ringspan/cpu.h>

typedef struct rsp_pool rsp_pool;

rsp_status rsp_pool_create(int threads, rsp_pool **pool);
void rsp_pool_destroy(rsp_pool *pool);
int rsp_pool_threads(const rsp_pool *pool);

/* As rsp_cpu_run. */
void rsp_pool_run(rsp_pool *pool, int64_t count, rsp_task *task, void *context);

#endif
