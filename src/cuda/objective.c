/* The public calls of the objectives. */
#include "loss/objective.h"

#include "cuda/loss.h"
#include "cuda/rank.h"
#include "loss/terms.h"

struct rsp_cuda_terms {
    rsp_cuda *cuda;
    const rsp_terms *terms;
    char *memory;     /* on the GPU */
    rsp_loss_job job; /* with the tables and buffers, which lie there */
    rsp_transfer *transfers;
};

static rsp_status upload_tables(rsp_cuda_terms *made) {
    const rsp_terms_summary *s = &made->terms->summary;
    rsp_loss_job *job = &made->job;
    int64_t *tables, count = s->count + 2 * s->samples + 1, bytes = count * (int64_t)sizeof *tables;
    int64_t buffer_bytes =
        RSP_LOSS_THREADS * (int64_t)sizeof(rsp_metrics) + job->degree * s->samples * (int64_t)sizeof(float);
    RSP_TRY(RSP_NEW(made->transfers, 2 * (int64_t)job->degree));
    RSP_TRY(RSP_NEW(tables, count));
    int64_t *targets = tables + s->count, *first_terms = targets + s->samples;
    for (int64_t term = 0; term < s->count; term++)
        tables[term] = s->sample_of[term], first_terms[s->sample_of[term] + 1]++;
    for (int64_t sample = 0; sample < s->samples; sample++)
        targets[sample] = s->sample_targets[sample], first_terms[sample + 1] += first_terms[sample];
    rsp_status status =
        rsp_gpu_context_upload(&made->cuda->context, tables, bytes, bytes + buffer_bytes, &made->memory);
    free(tables);
    RSP_TRY(status);
    job->sample_of = (const int64_t *)made->memory;
    job->sample_targets = job->sample_of + s->count, job->first_terms = job->sample_targets + s->samples;
    job->partial_sums = (rsp_metrics *)(made->memory + bytes);
    job->log_ratio_sums = (float *)(job->partial_sums + RSP_LOSS_THREADS);
    return RSP_OK;
}

rsp_status rsp_cuda_terms_prepare(rsp_cuda *cuda, const rsp_terms *terms, rsp_cuda_terms **prepared) {
    *prepared = NULL;
    if (!cuda) return RSP_FAIL(RSP_INVALID, "the rsp_cuda is NULL");
    RSP_TRY(rsp_terms_check_items(cuda->hosts, terms, "rsp_cuda_loss", (rsp_check_item[RSP_TERMS_ITEMS]){0}));
    RSP_TRY(RSP_NEW(*prepared, 1));
    **prepared = (rsp_cuda_terms){
        cuda, terms,
        .job = {.samples = terms->summary.samples, .rank = terms->rank, .degree = terms->degree}};
    int callers;
    rsp_failure failure = {0};
    if (rsp_keep(&failure, enter(cuda->number, &callers)) == RSP_OK)
        rsp_keep(&failure, upload_tables(*prepared));
    if (failure.status != RSP_OK) {
        rsp_cuda_terms_destroy(*prepared);
        *prepared = NULL;
    }
    return leave(cuda->number, callers, rsp_recall(&failure));
}

rsp_status rsp_cuda_terms_destroy(rsp_cuda_terms *prepared) {
    if (!prepared) return RSP_OK;
    const rsp_cuda *cuda = prepared->cuda;
    int callers;
    rsp_status status = enter(cuda->number, &callers);
    if (status == RSP_OK && prepared->memory)
        status = RSP_CUDA(cudaFreeAsync, prepared->memory, cuda->context.stream);
    free(prepared->transfers);
    free(prepared);
    return leave(cuda->number, callers, status);
}

/* Each rank sends its row to all others. */
static rsp_status gather_log_ratio_sums(const rsp_cuda_terms *terms, const rsp_loss_job *job) {
    rsp_group *group = terms->cuda->transport.group;
    rsp_transfer *next = terms->transfers;
    int64_t bytes = job->samples * (int64_t)sizeof(float);
    RSP_TRY(RSP_CUDA(rsp_launch_log_ratio_sums, terms->cuda->context.stream, job));
    for (int peer = 0; peer < job->degree; peer++) {
        if (peer == job->rank) continue;
        RSP_TRY(rsp_start_receive(group, next++, peer, job->log_ratio_sums + peer * job->samples, bytes));
        RSP_TRY(rsp_start_send(group, next++, peer, job->log_ratio_sums + job->rank * job->samples, bytes));
    }
    rsp_poll(group);
    return rsp_wait(group, terms->transfers, next - terms->transfers);
}

static rsp_status queue_job(const rsp_cuda_terms *terms, const rsp_loss_job *job) {
    const rsp_loss_inputs *in = &job->inputs;
    const void *arrays[] = {in->logprobs,     in->entropy,    in->old_logprobs,
                            in->ref_logprobs, in->advantages, in->term_advantages,
                            job->d_logprobs,  job->d_entropy, job->sums};
    for (int64_t i = 0; i < RSP_COUNT(arrays) && job->end > job->start; i++)
        RSP_TRY(check_place(terms->cuda, arrays[i], "an array of the loss"));
    if (job->objective.kind == RSP_OBJECTIVE_GSPO && job->samples > 0)
        RSP_TRY(gather_log_ratio_sums(terms, job));
    return job->end > job->start ? RSP_CUDA(rsp_launch_objective, terms->cuda->context.stream, job) : RSP_OK;
}

static rsp_status run_job(const rsp_cuda_terms *terms, const rsp_loss_job *job) {
    int callers;
    rsp_status status = enter(terms->cuda->number, &callers);
    return leave(terms->cuda->number, callers, status == RSP_OK ? queue_job(terms, job) : status);
}

static rsp_status make_job(const rsp_cuda_terms *terms, const rsp_objective *objective,
                           const rsp_loss_inputs *inputs, rsp_loss_job *job) {
    if (!terms) return RSP_FAIL(RSP_INVALID, "the prepared terms are NULL");
    *job = terms->job;
    RSP_TRY(rsp_take_loss_inputs(terms->terms, objective, inputs, &job->objective));
    job->inputs = *inputs, job->end = terms->terms->summary.count;
    return RSP_OK;
}

rsp_status rsp_cuda_loss(const rsp_cuda_terms *terms, const rsp_objective *objective,
                         const rsp_loss_inputs *inputs, float *d_logprobs, float *d_entropy,
                         rsp_metrics *sums) {
    rsp_loss_job job;
    RSP_TRY(make_job(terms, objective, inputs, &job));
    job.d_logprobs = d_logprobs, job.d_entropy = d_entropy, job.sums = sums;
    return run_job(terms, &job);
}

rsp_status rsp_cuda_loss_gradients(const rsp_cuda_terms *terms, const rsp_objective *objective,
                                   const rsp_loss_inputs *inputs, int64_t start, int64_t end,
                                   float *d_logprobs, float *d_entropy) {
    rsp_loss_job job;
    RSP_TRY(make_job(terms, objective, inputs, &job));
    RSP_TRY(rsp_check_term_range(terms->terms, &job.objective, start, end));
    job.start = start, job.end = end, job.d_logprobs = d_logprobs, job.d_entropy = d_entropy;
    return run_job(terms, &job);
}
