/* The public calls. Each makes the rank's card the current one, and puts the caller's back. */
#include <unistd.h>

#include "base/options.h"
#include "cuda/self_check.h"
#include "cuda/support.h"

struct rsp_cuda {
    int number; /* of the card */
    rsp_link link;
    rsp_card card;
    int64_t prepared; /* how many plans have been */
    /* Since the ranks last compared them: the calls made, and the first that failed. */
    int64_t calls;
    uint64_t history;
    rsp_failure failure;
};

struct rsp_cuda_plan {
    rsp_cuda *cuda;
    int64_t number;
    rsp_loaded loaded;
};

static rsp_status enter(int card, int *callers) {
    *callers = card;
    RSP_TRY(rsp_current_card(callers));
    return *callers == card ? RSP_OK : RSP_CUDA(cudaSetDevice, card);
}

static rsp_status leave(int card, int callers, rsp_status status) {
    if (callers == card) return status;
    cudaError_t error = cudaSetDevice(callers);
    return status != RSP_OK ? status : rsp_from_cuda(error, "cudaSetDevice");
}

static void close_rank(rsp_cuda *cuda, rsp_failure *failure) {
    rsp_link_close(&cuda->link, failure);
    rsp_card_close(&cuda->card, failure);
    free(cuda);
}

static rsp_status take_options(rsp_cuda *cuda, const rsp_cuda_options *given) {
    rsp_cuda_options options = RSP_CUDA_DEFAULTS;
    cuda->link.timeout = options.timeout;
    RSP_TRY(rsp_take_options(&options, given, "RSP_CUDA_DEFAULTS"));
    if (!(options.timeout >= 0))
        return RSP_FAIL(RSP_INVALID, "the timeout is %g, but must be 0 (none) or positive", options.timeout);
    cuda->link.timeout = options.timeout;
    return RSP_OK;
}

/* The link comes first, so that the other ranks can be told of whatever else fails. */
static rsp_status open_rank(rsp_cuda *cuda, ncclComm_t communicator, rsp_group *threads,
                            const rsp_cuda_options *options) {
    rsp_link *link = &cuda->link;
    rsp_failure failure = {0};
    rsp_keep(&failure, take_options(cuda, options));
    rsp_status status = communicator ? rsp_link_by_nccl(link, communicator)
                        : threads    ? rsp_link_on_one_card(link, threads)
                                     : rsp_link_alone(link);
    if (status == RSP_OK && communicator) status = rsp_link_connect(link);
    if (status != RSP_OK) return rsp_group_agree(threads, status);
    if (failure.status == RSP_OK) rsp_keep(&failure, rsp_card_open(&cuda->card, cuda->number, link->compute));
    const rsp_fact shared[] = {{"the card, which they must share", RSP_COUNTED, .count = cuda->number},
                               {"the process, which they must share", RSP_COUNTED, .count = getpid()}};
    return rsp_agree_on(link->hosts, rsp_recall(&failure), shared, threads ? RSP_COUNT(shared) : 0);
}

static rsp_status create(cudaStream_t stream, ncclComm_t communicator, rsp_group *threads,
                         const rsp_cuda_options *options, rsp_cuda **cuda) {
    *cuda = NULL;
    int card = 0, callers = 0;
    rsp_cuda *made = NULL;
    rsp_status status = communicator ? rsp_card_of_nccl(communicator, &card) : rsp_current_card(&card);
    if (status == RSP_OK) status = enter(card, &callers);
    if (status != RSP_OK) return rsp_group_agree(threads, status);
    if (RSP_NEW(made, 1) != RSP_OK) return leave(card, callers, rsp_group_agree(threads, RSP_NO_MEMORY));
    made->number = card, made->link.compute = stream;
    rsp_failure failure = {0};
    if (rsp_keep(&failure, open_rank(made, communicator, threads, options)) == RSP_OK)
        *cuda = made;
    else
        close_rank(made, &failure);
    return leave(card, callers, rsp_recall(&failure));
}

rsp_status rsp_cuda_create(cudaStream_t stream, ncclComm_t communicator, const rsp_cuda_options *options,
                           rsp_cuda **cuda) {
    return create(stream, communicator, NULL, options, cuda);
}

rsp_status rsp_cuda_create_on_one_card(cudaStream_t stream, rsp_group *threads,
                                       const rsp_cuda_options *options, rsp_cuda **cuda) {
    return create(stream, NULL, threads, options, cuda);
}

rsp_status rsp_cuda_destroy(rsp_cuda *cuda) {
    if (!cuda) return RSP_OK;
    int card = cuda->number, callers;
    rsp_failure failure = {0};
    rsp_keep(&failure, enter(card, &callers));
    close_rank(cuda, &failure);
    return leave(card, callers, rsp_recall(&failure));
}

/* Collective: makes what has gone wrong on any rank since the last time everybody's error, once. */
static rsp_status settle(rsp_cuda *cuda) {
    RSP_TRY(rsp_recall(&cuda->link.failure));
    const rsp_fact facts[] = {{"the number of forward and backward calls", RSP_COUNTED, .count = cuda->calls},
                              {"the plans or the order of their calls", RSP_HASHED, .hash = cuda->history}};
    rsp_status status = rsp_recall(&cuda->failure);
    cuda->failure.status = RSP_OK, cuda->calls = 0, cuda->history = 0;
    return rsp_agree_on(cuda->link.hosts, status, facts, RSP_COUNT(facts));
}

rsp_status rsp_cuda_synchronize(rsp_cuda *cuda) {
    if (!cuda) return RSP_FAIL(RSP_INVALID, "the rsp_cuda is NULL");
    int callers;
    rsp_status status = enter(cuda->number, &callers);
    if (status == RSP_OK) status = rsp_link_drain(&cuda->link, cuda->card.stream);
    if (status == RSP_OK) status = settle(cuda);
    return leave(cuda->number, callers, status);
}

static rsp_status load(rsp_cuda *cuda, const rsp_plan *plan, const rsp_scores *scores,
                       rsp_cuda_plan **prepared) {
    RSP_TRY(rsp_check_plan(plan, cuda->link.group));
    rsp_plan_options options = RSP_PLAN_DEFAULTS;
    options.exact = plan->exact;
    RSP_TRY(rsp_cuda_supports(cuda->card.capability, plan->mask, &plan->shape, &options, scores));
    RSP_TRY(RSP_NEW(*prepared, 1));
    (*prepared)->cuda = cuda, (*prepared)->number = cuda->prepared;
    RSP_TRY(rsp_card_load(&cuda->card, plan, scores, &(*prepared)->loaded));
    return rsp_self_check(&cuda->card, &cuda->link, &(*prepared)->loaded);
}

static rsp_status prepare(rsp_cuda *cuda, const rsp_plan *plan, const rsp_scores *scores,
                          rsp_cuda_plan **prepared) {
    RSP_TRY(settle(cuda));
    cuda->prepared++;
    rsp_status status = load(cuda, plan, scores, prepared);
    if (status != RSP_OK) return rsp_group_agree(cuda->link.hosts, status);
    rsp_call call = {plan, &plan->forward, .scores = (*prepared)->loaded.scores};
    return rsp_agree_on_call(cuda->link.hosts, &call, 0);
}

rsp_status rsp_cuda_prepare(rsp_cuda *cuda, const rsp_plan *plan, const rsp_scores *scores,
                            rsp_cuda_plan **prepared) {
    *prepared = NULL;
    if (!cuda) return RSP_FAIL(RSP_INVALID, "the rsp_cuda is NULL");
    int callers;
    rsp_failure failure = {0};
    if (rsp_keep(&failure, enter(cuda->number, &callers)) == RSP_OK)
        rsp_keep(&failure, prepare(cuda, plan, scores, prepared));
    if (failure.status != RSP_OK) {
        rsp_keep(&failure, rsp_cuda_plan_destroy(*prepared));
        *prepared = NULL;
    }
    return leave(cuda->number, callers, rsp_recall(&failure));
}

rsp_status rsp_cuda_plan_destroy(rsp_cuda_plan *prepared) {
    if (!prepared) return RSP_OK;
    const rsp_cuda *cuda = prepared->cuda;
    int callers;
    rsp_failure failure = {0};
    rsp_keep(&failure, enter(cuda->number, &callers));
    rsp_card_unload(&cuda->card, &prepared->loaded, &failure);
    free(prepared);
    return leave(cuda->number, callers, rsp_recall(&failure));
}

/* A kernel that met the host's memory would end the process's use of the card. */
static rsp_status check_tensors(const rsp_cuda *cuda, const rsp_call *call) {
    if (call->tensors[RSP_D_LSE].data)
        return RSP_FAIL(RSP_UNSUPPORTED, "the CUDA back end does not take d_lse; the CPU's kernels do");
    RSP_TRY(rsp_check_tensors(call));
    for (rsp_place place = RSP_Q; place < RSP_TENSORS && call->plan->summary.tokens > 0; place++) {
        struct cudaPointerAttributes memory;
        if (!call->tensors[place].data) continue;
        RSP_TRY(RSP_CUDA(cudaPointerGetAttributes, &memory, call->tensors[place].data));
        if (memory.type != cudaMemoryTypeManaged &&
            (memory.type != cudaMemoryTypeDevice || memory.device != cuda->number))
            return RSP_FAIL(RSP_INVALID, "%s is not in the memory of card %d", rsp_tensor_name(place),
                            cuda->number);
    }
    return RSP_OK;
}

static rsp_status run(const rsp_cuda_plan *prepared, rsp_call call) {
    rsp_cuda *cuda = prepared->cuda;
    RSP_TRY(rsp_recall(&cuda->link.failure));
    cuda->calls++;
    cuda->history = rsp_hash(cuda->history, 2 * (uint64_t)prepared->number + rsp_is_backward(&call));
    int callers;
    /* After a failure the rank's tensors are stale, so later calls must not send what follows from them. */
    rsp_failure failure = cuda->failure;
    if (rsp_keep(&failure, enter(cuda->number, &callers)) == RSP_OK)
        rsp_keep(&failure, check_tensors(cuda, &call));
    rsp_card_run(&cuda->card, &prepared->loaded, cuda->link.group, &call, &failure);
    return rsp_keep(&cuda->failure, leave(cuda->number, callers, rsp_recall(&failure)));
}

rsp_status rsp_cuda_forward(const rsp_cuda_plan *prepared, const rsp_qkv *in, rsp_tensor out, float *lse) {
    if (!prepared) return RSP_FAIL(RSP_INVALID, "the prepared plan is NULL");
    return run(prepared, rsp_forward_call(prepared->loaded.plan, in, out, lse));
}

rsp_status rsp_cuda_backward(const rsp_cuda_plan *prepared, const rsp_qkv *in, const rsp_outputs *outputs,
                             const rsp_qkv *gradients) {
    if (!prepared) return RSP_FAIL(RSP_INVALID, "the prepared plan is NULL");
    return run(prepared, rsp_backward_call(prepared->loaded.plan, in, outputs, gradients));
}
