/* A rank's threads. The thread that calls rsp_pool_run is thread 0 and works beside the others. */
#ifndef RSP_BASE_POOL_H
#define RSP_BASE_POOL_H

#include "base/status.h"

enum { RSP_MAX_THREADS = 1024 };

typedef struct rsp_pool rsp_pool;
typedef void rsp_task(void *context, int64_t task, int thread);

rsp_status rsp_pool_create(int threads, rsp_pool **pool);
void rsp_pool_destroy(rsp_pool *pool);
int rsp_pool_threads(const rsp_pool *pool);

/* Runs tasks 0 to count - 1 and returns when all have ended. They start in ascending order,
 * so a task may wait for an earlier one. */
void rsp_pool_run(rsp_pool *pool, int64_t count, rsp_task *task, void *context);

/* How many cores the process may run on. */
int rsp_available_cores(void);

#endif
