#include "gpu_ranks.h"

#include <math.h>

#include "cuda/self_check.h"

enum { MOST_RANKS = 16 };

bool checks_itself = true;

/* The linker sends the library here. */
__typeof__(rsp_self_check) __real_rsp_self_check, __wrap_rsp_self_check;

rsp_status __wrap_rsp_self_check(rsp_gpu_context *gpu, rsp_gpu_transport *link, const rsp_call *call,
                                 const rsp_loaded_pass *pass) {
    return checks_itself ? __real_rsp_self_check(gpu, link, call, pass) : RSP_OK;
}

rsp_cuda_options gpu_rank_options = RSP_CUDA_DEFAULTS;

rsp_status gpu_rank_create(gpu_rank *s, const rsp_cuda_options *options) {
    return s->communicator ? rsp_cuda_create(s->stream, s->communicator, options, &s->cuda)
                           : rsp_cuda_create_on_one_card(s->stream, s->threads, options, &s->cuda);
}

rsp_status gpu_rank_open(gpu_rank *s) {
    RSP_TRY(gpu_rank_create(s, &gpu_rank_options));
    return rsp_cuda_prepare(s->cuda, s->plan, &s->scores, &s->prepared);
}

rsp_status gpu_rank_attend(const gpu_rank *s) {
    RSP_TRY(rsp_cuda_forward(s->prepared, &s->in, s->outputs.out, s->lse));
    return rsp_cuda_backward_with(s->prepared, NULL, &s->in, &s->outputs, &s->gradients, s->d_sinks);
}

rsp_status gpu_rank_close(gpu_rank *s, rsp_status status) {
    rsp_failure failure = {0};
    if (rsp_keep(&failure, status) != RSP_OK && s->communicator)
        ncclCommAbort(s->communicator), s->communicator = NULL;
    rsp_keep(&failure, rsp_cuda_plan_destroy(s->prepared));
    rsp_keep(&failure, rsp_cuda_destroy(s->cuda));
    return rsp_recall(&failure);
}

static rsp_status attend_in_layers(gpu_rank *s, int layers) {
    rsp_status status = gpu_rank_open(s);
    for (int layer = 0; layer < layers && status == RSP_OK; layer++) status = gpu_rank_attend(s);
    return gpu_rank_close(s, status == RSP_OK ? rsp_cuda_synchronize(s->cuda) : status);
}

rsp_status attend_once(gpu_rank *s) { return attend_in_layers(s, 1); }
rsp_status attend_twice(gpu_rank *s) { return attend_in_layers(s, 2); }

typedef struct world {
    const problem *problem;
    scenario *play;
    ncclComm_t communicators[MOST_RANKS];
    answer *got;
} world;

/* Beside the tensors. */
enum { SLOPES = RSP_TENSORS, SINKS, BIAS, D_SINKS, ARRAYS };

static void point_at(gpu_rank *s, const rsp_tensor *t) {
    const problem *p = s->problem;
    s->in = (rsp_qkv){t[RSP_Q], t[RSP_K], t[RSP_V]},
    s->gradients = (rsp_qkv){t[RSP_DQ], t[RSP_DK], t[RSP_DV]};
    s->lse = t[RSP_LSE].data, s->d_sinks = p->has_sinks ? t[D_SINKS].data : NULL;
    s->outputs = (rsp_outputs){t[RSP_OUT], t[RSP_D_OUT], s->lse, p->has_d_lse ? t[RSP_D_LSE].data : NULL};
    s->scores = p->scores;
    if (p->has_alibi) s->scores.alibi_slopes = t[SLOPES].data;
    if (p->has_sinks) s->scores.sinks = t[SINKS].data;
    if (p->has_bias) s->scores.bias = (float *)t[BIAS].data + (p->scores.bias - p->bias);
}

static rsp_status attend_on_gpu(void *context, rsp_group *threads, const problem *p, const rsp_plan *plan,
                                const local *tensors, float *d_sinks) {
    const world *w = context;
    int rank = rsp_group_rank(threads);
    gpu_rank s = {rank, p, plan, threads, .communicator = w->communicators[rank]};
    local host[ARRAYS] = {[SLOPES] = {.tensor.data = (void *)p->slopes, .bytes = sizeof p->slopes},
                          {.tensor.data = (void *)p->sinks, .bytes = sizeof p->sinks},
                          {.tensor.data = p->bias, .bytes = p->bias_count * (int64_t)sizeof *p->bias},
                          {.tensor.data = d_sinks, .bytes = sizeof p->sinks}};
    memcpy(host, tensors, RSP_TENSORS * sizeof *host);
    rsp_tensor t[ARRAYS];
    RSP_TRY(RSP_CUDA(cudaSetDevice, s.communicator ? rank : 0));
    RSP_TRY(RSP_CUDA(cudaStreamCreate, &s.stream));
    for (int i = 0; i < ARRAYS; i++) {
        t[i] = host[i].tensor;
        RSP_TRY(RSP_CUDA(cudaMallocAsync, &t[i].data, (size_t)host[i].bytes + 1, s.stream));
        RSP_TRY(RSP_CUDA(cudaMemcpyAsync, t[i].data, host[i].tensor.data, (size_t)host[i].bytes,
                         cudaMemcpyHostToDevice, s.stream));
    }
    point_at(&s, t);
    RSP_TRY(w->play(&s));
    for (int i = 0; i < ARRAYS; i++) {
        size_t bytes = i < RSP_TENSORS || i == D_SINKS ? (size_t)host[i].bytes : 0;
        RSP_TRY(RSP_CUDA(cudaMemcpyAsync, host[i].tensor.data, t[i].data, bytes, cudaMemcpyDeviceToHost,
                         s.stream));
        RSP_TRY(RSP_CUDA(cudaFreeAsync, t[i].data, s.stream));
    }
    RSP_TRY(RSP_CUDA(cudaStreamSynchronize, s.stream));
    if (s.communicator && ncclCommDestroy(s.communicator) != ncclSuccess)
        return RSP_FAIL(RSP_TRANSPORT, "ncclCommDestroy failed");
    return RSP_CUDA(cudaStreamDestroy, s.stream);
}

static rsp_status solve_as_thread(rsp_group *threads, void *context) {
    const world *w = context;
    answer spare = answer_for(w->problem);
    rsp_status status =
        solve_by(threads, attend_on_gpu, context, w->problem, rsp_group_rank(threads) == 0 ? w->got : &spare);
    answer_free(&spare);
    return status;
}

rsp_status solve_on_gpus(const problem *p, transport how, scenario *play, answer *got) {
    *got = answer_for(p);
    world w = {p, play, .got = got};
    if (how == BY_NCCL && ncclCommInitAll(w.communicators, p->degree, NULL) != ncclSuccess)
        return RSP_FAIL(RSP_TRANSPORT, "ncclCommInitAll failed");
    return rsp_run_threads(p->degree, solve_as_thread, &w);
}

/* Two of three have heads that the kernels read where they lie. A GPU's tanh has 11 good bits. */
problem problem_for_our_kernels(uint64_t seed) {
    problem p = problem_draw(seed);
    if (p.shape.type == RSP_F32) p.shape.type = seed % 2 ? RSP_BF16 : RSP_F16;
    if (seed % 3)
        p.shape.dim = rsp_round_up(p.shape.dim, 8), p.shape.value_dim = rsp_round_up(p.shape.value_dim, 8);
    if (p.plan.key_budget) p.plan.key_budget *= 8;
    p.lse_slack = p.scores.softcap > 0 ? 5e-3 : 1e-4;
    return p;
}

problem problem_for_cudnn(uint64_t seed, int capability) {
    problem p = problem_draw(seed);
    float scale = fabsf(p.scores.scale);
    p.scores = (rsp_scores)RSP_SCORES_DEFAULTS, p.scores.scale = scale;
    p.has_alibi = p.has_bias = p.has_sinks = p.has_d_lse = false, p.predicate = NULL;
    if (p.shape.type == RSP_F32) p.shape.type = seed % 2 ? RSP_BF16 : RSP_F16;
    if (capability != 90 && rsp_max(p.shape.dim, p.shape.value_dim) > 128)
        p.shape.dim = (p.shape.dim + 1) / 2, p.shape.value_dim = (p.shape.value_dim + 1) / 2;
    p.lse_slack = 1e-4;
    return p;
}

bool is_right_on_gpus(problem p, transport how, scenario *play) {
    problem_fill(&p);
    answer want = reference_answer(&p), got;
    rsp_status status = solve_on_gpus(&p, how, play, &got);
    if (status != RSP_OK) fprintf(stderr, "%s\n", rsp_last_error()), problem_print(&p);
    bool right = status == RSP_OK && answers_agree(&p, &got, &want, usual_tolerance(p.shape.type));
    answer_free(&got), answer_free(&want), problem_free(&p);
    return right;
}
