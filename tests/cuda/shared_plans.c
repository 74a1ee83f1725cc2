/* Each problem gets new ranks, which would build all their kernels again: hours, for the table of cases. The
 * linker sends the library here instead, where a GPU's plans last as long as the process. */
#include <pthread.h>

#include "base/memory.h"
#include "cuda/cudnn/cudnn.h"

enum { MOST_GPUS = 16 };

/* A lock for each GPU: a kernel's first launch may wait for its GPU, and that for another GPU's transfer.
 */
static struct cache {
    pthread_mutex_t lock;
    rsp_cudnn_handle *builder;
    RSP_LIST(rsp_built) built;
} caches[MOST_GPUS];

__attribute__((constructor)) static void make_locks(void) {
    for (int gpu = 0; gpu < MOST_GPUS; gpu++) pthread_mutex_init(&caches[gpu].lock, NULL);
}

__typeof__(rsp_cudnn_graph_build) __real_rsp_cudnn_graph_build, __wrap_rsp_cudnn_graph_build;
__typeof__(rsp_cudnn_graph_run) __real_rsp_cudnn_graph_run, __wrap_rsp_cudnn_graph_run;

static rsp_status find_or_build(int number, const rsp_cudnn_shape *shape, rsp_built *built) {
    rsp_gpu gpu;
    RSP_TRY(rsp_gpu_describe(number, &gpu));
    struct cache *cache = &caches[number];
    for (int64_t i = 0; i < cache->built.count; i++)
        if (rsp_same_shape(&cache->built.items[i].shape, shape))
            return *built = cache->built.items[i], RSP_OK;
    if (!cache->builder) RSP_TRY(rsp_cudnn_handle_create(NULL, gpu.capability, &cache->builder));
    RSP_TRY(__real_rsp_cudnn_graph_build(cache->builder, shape, &built->plan, &built->workspace_bytes));
    return RSP_PUSH(cache->built, *built);
}

rsp_status __wrap_rsp_cudnn_graph_build(rsp_cudnn_handle *handle, const rsp_cudnn_shape *shape,
                                        const rsp_cudnn_graph **plan, int64_t *workspace_bytes) {
    rsp_built built = {.shape = *shape};
    (void)handle;
    int gpu;
    RSP_TRY(rsp_current_gpu(&gpu));
    pthread_mutex_lock(&caches[gpu].lock);
    rsp_status status = find_or_build(gpu, shape, &built);
    pthread_mutex_unlock(&caches[gpu].lock);
    *plan = built.plan, *workspace_bytes = built.workspace_bytes;
    return status;
}

/* cuDNN does not promise that two threads may queue one plan at once. */
rsp_status __wrap_rsp_cudnn_graph_run(rsp_cudnn_handle *handle, const rsp_cudnn_graph *plan,
                                      void *const operands[RSP_OPERANDS], void *workspace) {
    int gpu;
    RSP_TRY(rsp_current_gpu(&gpu));
    pthread_mutex_lock(&caches[gpu].lock);
    rsp_status status = __real_rsp_cudnn_graph_run(handle, plan, operands, workspace);
    pthread_mutex_unlock(&caches[gpu].lock);
    return status;
}
