/* The public calls of attention. */
#include <unistd.h>

#include "core/options.h"
#include "cuda/rank.h"
#include "cuda/self_check.h"
#include "plan/choice.h"

struct rsp_cuda_plan {
    rsp_cuda *cuda;
    int64_t number;
    const rsp_plan *plan;
    rsp_scores scores;
    bool suits_cudnn;
    rsp_loaded *loaded; /* which a call may add to */
};

rsp_status rsp_cuda_supports(int capability, const rsp_mask *mask, const rsp_shape *shape,
                             const rsp_plan_options *options, const rsp_scores *scores) {
    rsp_gpu gpu = {.capability = capability};
    if (capability == 0) {
        RSP_TRY(rsp_current_gpu(&gpu.number));
        RSP_TRY(rsp_gpu_describe(gpu.number, &gpu));
    }
    if (shape) RSP_TRY(rsp_check_shape(shape));
    RSP_TRY(rsp_take_options(&(rsp_plan_options)RSP_PLAN_DEFAULTS, options, "RSP_PLAN_DEFAULTS"));
    RSP_TRY(rsp_take_scores(&(rsp_scores){0}, scores, &(rsp_shape){.dim = 1}));
    return rsp_gpu_check(gpu.capability, mask, shape);
}

static void close_rank(rsp_cuda *cuda, rsp_failure *failure) {
    rsp_gpu_transport_close(&cuda->transport, failure);
    rsp_gpu_context_close(&cuda->context, failure);
    free(cuda);
}

static rsp_status take_options(rsp_cuda *cuda, const rsp_cuda_options *given) {
    rsp_cuda_options options = RSP_CUDA_DEFAULTS;
    cuda->transport.timeout = options.timeout;
    RSP_TRY(rsp_take_options(&options, given, "RSP_CUDA_DEFAULTS"));
    if (!(options.timeout >= 0))
        return RSP_FAIL(RSP_INVALID, "the timeout is %g, but must be 0 (none) or positive", options.timeout);
    cuda->transport.timeout = options.timeout;
    if (options.reserved_sms < 0)
        return RSP_FAIL(RSP_INVALID, "reserved_sms is %d, but must not be negative", options.reserved_sms);
    cuda->hosts = options.hosts;
    cuda->context.settings =
        (rsp_gpu_settings){.reserved_sms = options.reserved_sms, .deterministic = options.deterministic};
    static const char *const backends[] = {"cuda", "cudnn", "auto"};
    for (cuda->backend = 0; cuda->backend < RSP_COUNT(backends); cuda->backend++)
        if (strcmp(options.backend ? options.backend : "auto", backends[cuda->backend]) == 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "the backend is \"%s\", but must be auto, cuda or cudnn", options.backend);
}

/* The transport comes first, so that the other ranks can be told of whatever else fails. */
static rsp_status open_rank(rsp_cuda *cuda, ncclComm_t communicator, rsp_group *threads,
                            const rsp_cuda_options *options) {
    rsp_gpu_transport *transport = &cuda->transport;
    rsp_failure failure = {0};
    rsp_keep(&failure, take_options(cuda, options));
    if (!communicator) cuda->context.settings.reserved_sms = 0; /* copies need none */
    rsp_status status = communicator ? rsp_gpu_transport_by_nccl(transport, communicator)
                        : threads    ? rsp_gpu_transport_on_one_gpu(transport, threads)
                                     : rsp_gpu_transport_alone(transport);
    if (status == RSP_OK && communicator) status = rsp_gpu_transport_connect(transport);
    if (status != RSP_OK) return rsp_group_agree(threads, status);
    if (failure.status == RSP_OK)
        rsp_keep(&failure, rsp_gpu_context_open(&cuda->context, cuda->number, transport->compute));
    const rsp_group *own = transport->host_group;
    if (!cuda->hosts) cuda->hosts = transport->host_group;
    if (cuda->hosts->rank != own->rank || cuda->hosts->degree != own->degree)
        rsp_keep(&failure, RSP_FAIL(RSP_INVALID, "rank %d of %d is rank %d of %d among the hosts", own->rank,
                                    own->degree, cuda->hosts->rank, cuda->hosts->degree));
    const rsp_check_item items[] = {
        {"having a group of hosts", RSP_ITEM_HASH, .hash = cuda->hosts != own},
        {"the process, which they must share", RSP_ITEM_INTEGER, .integer = threads ? getpid() : 0}};
    return rsp_check_consistency(transport->host_group, rsp_recall(&failure), items, RSP_COUNT(items));
}

static rsp_status create(cudaStream_t stream, ncclComm_t communicator, rsp_group *threads,
                         const rsp_cuda_options *options, rsp_cuda **cuda) {
    *cuda = NULL;
    int gpu = 0, callers = 0;
    rsp_cuda *made = NULL;
    rsp_status status = communicator ? rsp_gpu_of_nccl(communicator, &gpu) : rsp_current_gpu(&gpu);
    if (status == RSP_OK) status = enter(gpu, &callers);
    if (status != RSP_OK) return rsp_group_agree(threads, status);
    if (RSP_NEW(made, 1) != RSP_OK) return leave(gpu, callers, rsp_group_agree(threads, RSP_NO_MEMORY));
    made->number = gpu, made->transport.compute = stream;
    rsp_failure failure = {0};
    if (rsp_keep(&failure, open_rank(made, communicator, threads, options)) == RSP_OK)
        *cuda = made;
    else
        close_rank(made, &failure);
    return leave(gpu, callers, rsp_recall(&failure));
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
    int gpu = cuda->number, callers;
    rsp_failure failure = {0};
    rsp_keep(&failure, enter(gpu, &callers));
    close_rank(cuda, &failure);
    return leave(gpu, callers, rsp_recall(&failure));
}

rsp_status rsp_cuda_reserve(rsp_cuda *cuda, int64_t bytes) {
    enum { OWN_BYTES = 4 << 20 }; /* the launches' counters and the sinks' partial sums */
    if (!cuda || bytes < 0 || bytes > INT64_MAX / 2)
        return RSP_FAIL(RSP_INVALID, "the rsp_cuda is NULL, or the bytes are out of range");
    int callers;
    rsp_status status = enter(cuda->number, &callers);
    if (status == RSP_OK) status = rsp_gpu_context_reserve(&cuda->context, bytes + OWN_BYTES);
    return leave(cuda->number, callers, status);
}

rsp_group *rsp_cuda_transfers(rsp_cuda *cuda) { return cuda->transport.group; }

/* Collective: reports on every rank, once, a failure that any rank has had since the last check. */
static rsp_status check_past_calls(rsp_cuda *cuda) {
    RSP_TRY(rsp_recall(&cuda->transport.failure));
    const rsp_check_item items[] = {
        {"the number of forward and backward calls", RSP_ITEM_INTEGER, .integer = cuda->calls},
        {"the plans, the scores or the order of their calls", RSP_ITEM_HASH, .hash = cuda->history}};
    rsp_status status = rsp_recall(&cuda->failure);
    cuda->failure.status = RSP_OK, cuda->calls = 0, cuda->history = 0;
    return rsp_check_consistency(cuda->hosts, status, items, RSP_COUNT(items));
}

rsp_status rsp_cuda_synchronize(rsp_cuda *cuda) {
    if (!cuda) return RSP_FAIL(RSP_INVALID, "the rsp_cuda is NULL");
    int callers;
    rsp_status status = enter(cuda->number, &callers);
    if (status == RSP_OK) status = rsp_gpu_transport_drain(&cuda->transport, cuda->context.stream);
    if (status == RSP_OK) status = check_past_calls(cuda);
    return leave(cuda->number, callers, status);
}

static rsp_status take_scores(const rsp_cuda *cuda, rsp_scores *scores, const rsp_scores *given,
                              const rsp_plan *plan) {
    RSP_TRY(rsp_take_scores(scores, given, &plan->shape));
    RSP_TRY(check_place(cuda, scores->alibi_slopes, "alibi_slopes"));
    RSP_TRY(check_place(cuda, scores->sinks, "sinks"));
    return check_place(cuda, scores->bias, "bias");
}

/* Chooses the call's kernels, and makes them ready if they are not. */
static rsp_status load(const rsp_cuda_plan *prepared, const rsp_call *call, const rsp_loaded_pass **pass) {
    rsp_cuda *cuda = prepared->cuda;
    rsp_status by_cudnn =
        prepared->suits_cudnn ? rsp_cudnn_check_call(call, prepared->scores.scale) : RSP_UNSUPPORTED;
    if (cuda->backend == RSP_BACKEND_CUDNN) RSP_TRY(by_cudnn);
    rsp_backend backend = by_cudnn == RSP_OK ? RSP_BACKEND_CUDNN : RSP_BACKEND_CUDA;
    RSP_TRY(rsp_gpu_context_load(&cuda->context, prepared->loaded, call, backend, pass));
    return rsp_self_check(&cuda->context, &cuda->transport, call, *pass);
}

static rsp_status make_plan(rsp_cuda *cuda, const rsp_plan *plan, const rsp_scores *scores,
                            rsp_cuda_plan **prepared) {
    const rsp_gpu_settings *settings = &cuda->context.settings;
    RSP_TRY(rsp_check_plan(plan, cuda->transport.group));
    RSP_TRY(rsp_gpu_check(settings->gpu.capability, plan->mask, &plan->shape));
    rsp_status by_cudnn = rsp_cudnn_check_plan(plan, settings);
    if (cuda->backend == RSP_BACKEND_CUDNN) RSP_TRY(by_cudnn);
    bool prefers_ours = cuda->backend == RSP_BACKEND_CUDA ||
                        (cuda->backend == RSP_BACKEND_AUTO && rsp_gpu_is_proven(settings->gpu.capability));
    RSP_TRY(RSP_NEW(*prepared, 1));
    **prepared =
        (rsp_cuda_plan){cuda, cuda->prepared, plan, .suits_cudnn = by_cudnn == RSP_OK && !prefers_ours};
    RSP_TRY(RSP_NEW((*prepared)->loaded, 1));
    RSP_TRY(take_scores(cuda, &(*prepared)->scores, scores, plan));
    rsp_call call = {plan, .scores = (*prepared)->scores};
    for (rsp_place place = RSP_Q; place < RSP_TENSORS; place++) {
        rsp_view view = rsp_tensor_view(&plan->shape, 0, place);
        call.tensors[place] = rsp_token_major(NULL, view.heads, view.width);
    }
    const rsp_loaded_pass *pass;
    call.pass = &plan->forward;
    RSP_TRY(load(*prepared, &call, &pass));
    call.pass = &plan->backward;
    return load(*prepared, &call, &pass);
}

/* The values of slopes and sinks lie on the GPU, and are not compared. */
static rsp_status check_same_plan(const rsp_cuda_plan *prepared) {
    const rsp_cuda *cuda = prepared->cuda;
    rsp_call call = {prepared->plan, &prepared->plan->forward, .scores = prepared->scores};
    const rsp_check_item items[] = {
        {"having ALiBi slopes", RSP_ITEM_HASH, .hash = call.scores.alibi_slopes != NULL},
        {"having sinks", RSP_ITEM_HASH, .hash = call.scores.sinks != NULL}};
    call.scores.alibi_slopes = call.scores.sinks = NULL;
    RSP_TRY(rsp_check_same_call(cuda->hosts, &call, cuda->context.settings.gpu.capability));
    return rsp_check_consistency(cuda->hosts, RSP_OK, items, RSP_COUNT(items));
}

static rsp_status prepare(rsp_cuda *cuda, const rsp_plan *plan, const rsp_scores *scores,
                          rsp_cuda_plan **prepared) {
    RSP_TRY(check_past_calls(cuda));
    cuda->prepared++;
    rsp_status status = make_plan(cuda, plan, scores, prepared);
    return status == RSP_OK ? check_same_plan(*prepared) : rsp_group_agree(cuda->hosts, status);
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
    if (prepared->loaded) rsp_gpu_context_unload(&cuda->context, prepared->loaded, &failure);
    free(prepared->loaded);
    free(prepared);
    return leave(cuda->number, callers, rsp_recall(&failure));
}

static rsp_status check_call(const rsp_cuda *cuda, rsp_call *call, const rsp_scores *scores) {
    if (scores) RSP_TRY(take_scores(cuda, &call->scores, scores, call->plan));
    if (call->d_sinks && !call->scores.sinks)
        return RSP_FAIL(RSP_INVALID, "d_sinks is given, but the scores have no sinks");
    RSP_TRY(rsp_check_tensors(call));
    for (rsp_place place = RSP_Q; place < RSP_TENSORS && call->plan->summary.tokens > 0; place++)
        RSP_TRY(check_place(cuda, call->tensors[place].data, rsp_tensor_name(place)));
    return check_place(cuda, call->d_sinks, "d_sinks");
}

static rsp_status start_call(const rsp_cuda_plan *prepared, rsp_call *call, const rsp_scores *scores,
                             const rsp_loaded_pass **pass) {
    RSP_TRY(check_call(prepared->cuda, call, scores));
    RSP_TRY(load(prepared, call, pass));
    size_t bytes = (size_t)call->plan->shape.heads * sizeof *call->d_sinks;
    return call->d_sinks ? RSP_CUDA(cudaMemsetAsync, call->d_sinks, 0, bytes, prepared->cuda->context.stream)
                         : RSP_OK;
}

static uint64_t hash_of_call(uint64_t history, const rsp_cuda_plan *prepared, const rsp_call *call) {
    const rsp_scores *s = &call->scores;
    const uint64_t words[] = {prepared->number,
                              rsp_is_backward(call),
                              rsp_float_bits(s->scale),
                              rsp_float_bits(s->softcap),
                              rsp_float_bits(s->dropout),
                              s->dropout > 0 ? s->dropout_seed : 0,
                              !s->alibi_slopes,
                              !s->sinks,
                              !s->bias};
    return rsp_hash_bytes(history, words, sizeof words);
}

static rsp_status run(const rsp_cuda_plan *prepared, rsp_call call, const rsp_scores *scores) {
    rsp_cuda *cuda = prepared->cuda;
    RSP_TRY(rsp_recall(&cuda->transport.failure));
    int callers;
    const rsp_loaded_pass *pass = NULL;
    call.scores = prepared->scores;
    /* After a failure the rank's tensors are stale, so later calls must not send what follows from them. */
    rsp_failure failure = cuda->failure;
    if (rsp_keep(&failure, enter(cuda->number, &callers)) == RSP_OK && failure.status == RSP_OK)
        rsp_keep(&failure, start_call(prepared, &call, scores, &pass));
    cuda->calls++;
    cuda->history = hash_of_call(cuda->history, prepared, &call);
    rsp_gpu_context_run(&cuda->context, prepared->loaded, pass, cuda->transport.group, &call, &failure);
    return rsp_keep(&cuda->failure, leave(cuda->number, callers, rsp_recall(&failure)));
}

rsp_status rsp_cuda_forward_with(const rsp_cuda_plan *prepared, const rsp_scores *scores, const rsp_qkv *in,
                                 rsp_tensor out, float *lse) {
    if (!prepared) return RSP_FAIL(RSP_INVALID, "the prepared plan is NULL");
    return run(prepared, rsp_forward_call(prepared->plan, in, out, lse), scores);
}

rsp_status rsp_cuda_backward_with(const rsp_cuda_plan *prepared, const rsp_scores *scores, const rsp_qkv *in,
                                  const rsp_outputs *outputs, const rsp_qkv *gradients, float *d_sinks) {
    if (!prepared) return RSP_FAIL(RSP_INVALID, "the prepared plan is NULL");
    rsp_call call = rsp_backward_call(prepared->plan, in, outputs, gradients);
    call.d_sinks = d_sinks;
    return run(prepared, call, scores);
}

rsp_status rsp_cuda_forward(const rsp_cuda_plan *prepared, const rsp_qkv *in, rsp_tensor out, float *lse) {
    return rsp_cuda_forward_with(prepared, NULL, in, out, lse);
}

rsp_status rsp_cuda_backward(const rsp_cuda_plan *prepared, const rsp_qkv *in, const rsp_outputs *outputs,
                             const rsp_qkv *gradients) {
    return rsp_cuda_backward_with(prepared, NULL, in, outputs, gradients, NULL);
}
