/* Each problem gets new ranks, which would build all their kernels again: hours, for the table of cases. The
 * linker sends the library here instead, where a card's plans last as long as the process. */
#include <pthread.h>

#include "base/memory.h"
#include "cuda/cudnn/cudnn.h"

enum { MOST_CARDS = 16 };

/* A lock for each card: a kernel's first launch may wait for its card, and that for another card's transfer.
 */
static struct shelf {
    pthread_mutex_t lock;
    rsp_fused *builder;
    RSP_LIST(rsp_built) built;
} shelves[MOST_CARDS];

__attribute__((constructor)) static void make_locks(void) {
    for (int card = 0; card < MOST_CARDS; card++) pthread_mutex_init(&shelves[card].lock, NULL);
}

__typeof__(rsp_fused_build) __real_rsp_fused_build, __wrap_rsp_fused_build;
__typeof__(rsp_fused_run) __real_rsp_fused_run, __wrap_rsp_fused_run;

static rsp_status find_or_build(int card, const rsp_fused_shape *shape, rsp_built *built) {
    rsp_gpu gpu;
    RSP_TRY(rsp_gpu_describe(card, &gpu));
    struct shelf *shelf = &shelves[card];
    for (int64_t i = 0; i < shelf->built.count; i++)
        if (rsp_same_shape(&shelf->built.items[i].shape, shape))
            return *built = shelf->built.items[i], RSP_OK;
    if (!shelf->builder) RSP_TRY(rsp_fused_create(NULL, gpu.capability, &shelf->builder));
    RSP_TRY(__real_rsp_fused_build(shelf->builder, shape, &built->plan, &built->workspace_bytes));
    return RSP_PUSH(shelf->built, *built);
}

rsp_status __wrap_rsp_fused_build(rsp_fused *fused, const rsp_fused_shape *shape, const rsp_fused_plan **plan,
                                  int64_t *workspace_bytes) {
    rsp_built built = {.shape = *shape};
    (void)fused;
    int card;
    RSP_TRY(rsp_current_gpu(&card));
    pthread_mutex_lock(&shelves[card].lock);
    rsp_status status = find_or_build(card, shape, &built);
    pthread_mutex_unlock(&shelves[card].lock);
    *plan = built.plan, *workspace_bytes = built.workspace_bytes;
    return status;
}

/* cuDNN does not promise that two threads may queue one plan at once. */
rsp_status __wrap_rsp_fused_run(rsp_fused *fused, const rsp_fused_plan *plan,
                                void *const operands[RSP_OPERANDS], void *workspace) {
    int card;
    RSP_TRY(rsp_current_gpu(&card));
    pthread_mutex_lock(&shelves[card].lock);
    rsp_status status = __real_rsp_fused_run(fused, plan, operands, workspace);
    pthread_mutex_unlock(&shelves[card].lock);
    return status;
}
