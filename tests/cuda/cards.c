#include "cards.h"

#include <math.h>

#include "cuda/failure.h"
#include "plan/steps.h"

enum { MOST_RANKS = 16 };

rsp_status stand_create(stand *s, const rsp_cuda_options *options) {
    return s->communicator ? rsp_cuda_create(s->stream, s->communicator, options, &s->cuda)
                           : rsp_cuda_create_on_one_card(s->stream, s->threads, options, &s->cuda);
}

rsp_status stand_open(stand *s) {
    RSP_TRY(stand_create(s, NULL));
    return rsp_cuda_prepare(s->cuda, s->plan, &s->problem->scores, &s->prepared);
}

rsp_status stand_attend(const stand *s) {
    RSP_TRY(rsp_cuda_forward(s->prepared, &s->in, s->outputs.out, s->lse));
    return rsp_cuda_backward(s->prepared, &s->in, &s->outputs, &s->gradients);
}

rsp_status stand_close(stand *s, rsp_status status) {
    rsp_failure failure = {0};
    if (rsp_keep(&failure, status) != RSP_OK && s->communicator)
        ncclCommAbort(s->communicator), s->communicator = NULL;
    rsp_keep(&failure, rsp_cuda_plan_destroy(s->prepared));
    rsp_keep(&failure, rsp_cuda_destroy(s->cuda));
    return rsp_recall(&failure);
}

rsp_status attend_twice(stand *s) {
    rsp_status status = stand_open(s);
    for (int layer = 0; layer < 2 && status == RSP_OK; layer++) status = stand_attend(s);
    return stand_close(s, status == RSP_OK ? rsp_cuda_synchronize(s->cuda) : status);
}

typedef struct world {
    const problem *problem;
    scenario *play;
    ncclComm_t communicators[MOST_RANKS];
    answer *got;
} world;

static rsp_status attend_on_card(void *context, rsp_group *threads, const problem *p, const rsp_plan *plan,
                                 const local *host, float *d_sinks) {
    const world *w = context;
    int rank = rsp_group_rank(threads);
    stand s = {rank, p, plan, threads, .communicator = w->communicators[rank]};
    rsp_tensor t[RSP_TENSORS];
    (void)d_sinks;
    RSP_TRY(RSP_CUDA(cudaSetDevice, s.communicator ? rank : 0));
    RSP_TRY(RSP_CUDA(cudaStreamCreate, &s.stream));
    for (int i = 0; i < RSP_TENSORS; i++) {
        t[i] = host[i].tensor;
        RSP_TRY(RSP_CUDA(cudaMallocAsync, &t[i].data, (size_t)host[i].bytes + 1, s.stream));
        RSP_TRY(RSP_CUDA(cudaMemcpyAsync, t[i].data, host[i].tensor.data, (size_t)host[i].bytes,
                         cudaMemcpyHostToDevice, s.stream));
    }
    s.in = (rsp_qkv){t[RSP_Q], t[RSP_K], t[RSP_V]}, s.gradients = (rsp_qkv){t[RSP_DQ], t[RSP_DK], t[RSP_DV]};
    s.lse = t[RSP_LSE].data, s.outputs = (rsp_outputs){t[RSP_OUT], t[RSP_D_OUT], s.lse, NULL};
    RSP_TRY(w->play(&s));
    for (int i = 0; i < RSP_TENSORS; i++) {
        RSP_TRY(RSP_CUDA(cudaMemcpyAsync, host[i].tensor.data, t[i].data, (size_t)host[i].bytes,
                         cudaMemcpyDeviceToHost, s.stream));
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
    rsp_status status = solve_by(threads, attend_on_card, context, w->problem,
                                 rsp_group_rank(threads) == 0 ? w->got : &spare);
    answer_free(&spare);
    return status;
}

rsp_status solve_on_cards(const problem *p, carrier how, scenario *play, answer *got) {
    *got = answer_for(p);
    world w = {p, play, .got = got};
    if (how == BY_NCCL && ncclCommInitAll(w.communicators, p->degree, NULL) != ncclSuccess)
        return RSP_FAIL(RSP_TRANSPORT, "ncclCommInitAll failed");
    return rsp_run_threads(p->degree, solve_as_thread, &w);
}

problem problem_for_cards(uint64_t seed, int capability) {
    problem p = problem_draw(seed);
    float scale = fabsf(p.scores.scale);
    p.scores = (rsp_scores)RSP_SCORES_DEFAULTS, p.scores.scale = scale;
    p.has_alibi = p.has_bias = p.has_sinks = p.has_d_lse = false, p.predicate = NULL;
    if (p.shape.type == RSP_F32) p.shape.type = seed % 2 ? RSP_BF16 : RSP_F16;
    while (rsp_cuda_supports(capability, NULL, &p.shape, NULL, NULL) != RSP_OK)
        p.shape.dim = (p.shape.dim + 1) / 2, p.shape.value_dim = (p.shape.value_dim + 1) / 2;
    p.lse_slack = 1e-4;
    return p;
}

bool is_right_on_cards(problem p, carrier how) {
    problem_fill(&p);
    answer want = reference_answer(&p), got;
    rsp_status status = solve_on_cards(&p, how, attend_twice, &got);
    if (status != RSP_OK) fprintf(stderr, "%s\n", rsp_last_error()), problem_print(&p);
    bool right = status == RSP_OK && answers_agree(&p, &got, &want, usual_tolerance(p.shape.type));
    answer_free(&got), answer_free(&want), problem_free(&p);
    return right;
}
