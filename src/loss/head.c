#include "loss/head.h"

#include "base/memory.h"

/* A chunk reads the whole weight three times, so a short one is slow: a huge vocabulary may pass the limit.
 */
enum { CHUNK_BYTES = 56 << 20, FEWEST_CHUNK_TERMS = 96, MOST_CHUNK_TERMS = 1536 };

static int64_t chunk_terms(int64_t hidden, int64_t vocabulary, int64_t most_terms) {
    int64_t fitting = CHUNK_BYTES / (int64_t)sizeof(float) / (vocabulary + hidden);
    return rsp_min(rsp_clamp(fitting, FEWEST_CHUNK_TERMS, MOST_CHUNK_TERMS), rsp_max(most_terms, 1));
}

int64_t rsp_head_bytes(int64_t hidden, int64_t vocabulary, int64_t most_terms) {
    return chunk_terms(hidden, vocabulary, most_terms) *
           ((vocabulary + hidden) * (int64_t)sizeof(float) + (int64_t)sizeof(double));
}

rsp_status rsp_head_init(rsp_head *head, int64_t hidden, int64_t vocabulary, int64_t most_terms) {
    int64_t chunk = chunk_terms(hidden, vocabulary, most_terms);
    *head = (rsp_head){.hidden = hidden, .vocabulary = vocabulary, .chunk = chunk};
    RSP_TRY(RSP_NEW(head->logits, chunk * vocabulary));
    RSP_TRY(RSP_NEW(head->states, chunk * hidden));
    return RSP_NEW(head->losses, chunk);
}

void rsp_head_free(rsp_head *head) {
    free(head->logits);
    free(head->states);
    free(head->losses);
}

typedef struct chunk_job {
    const rsp_head *head;
    const rsp_kernels *kernels;
    const rsp_term *terms;
} chunk_job;

/* Replaces a term's logits by their gradient. */
static void cross_entropy(void *context, int64_t index, int thread) {
    (void)thread;
    const chunk_job *job = context;
    rsp_term term = job->terms[index];
    float *logits = job->head->logits + index * job->head->vocabulary, chosen = logits[term.target];
    double lse = job->kernels->softmax(logits, job->head->vocabulary, (float)term.weight);
    job->head->losses[index] = term.weight * (lse - chosen);
    logits[term.target] -= (float)term.weight;
}

double rsp_head_loss(const rsp_head *head, rsp_cpu *cpu, const rsp_term *terms, int64_t count,
                     const float *states, const float *weight, float *d_states, float *d_weight) {
    int64_t hidden = head->hidden, vocabulary = head->vocabulary, chunks = rsp_divide_up(count, head->chunk);
    double loss = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        int64_t first = rsp_cut(count, chunks, chunk), rows = rsp_cut(count, chunks, chunk + 1) - first;
        chunk_job job = {head, cpu->kernels, terms + first};
        for (int64_t i = 0; i < rows; i++)
            memcpy(head->states + i * hidden, states + job.terms[i].token * hidden,
                   (size_t)hidden * sizeof *states);

        cpu->kernels->product(cpu, &(rsp_product){rows, vocabulary, hidden, rsp_by_rows(head->states, hidden),
                                                  rsp_transposed(weight, hidden), head->logits, vocabulary,
                                                  false});
        rsp_pool_run(cpu->pool, rows, cross_entropy, &job);
        cpu->kernels->product(cpu, &(rsp_product){vocabulary, hidden, rows,
                                                  rsp_transposed(head->logits, vocabulary),
                                                  rsp_by_rows(head->states, hidden), d_weight, hidden, true});
        cpu->kernels->product(cpu,
                              &(rsp_product){rows, hidden, vocabulary, rsp_by_rows(head->logits, vocabulary),
                                             rsp_by_rows(weight, hidden), head->states, hidden, false});

        for (int64_t i = 0; i < rows; i++) {
            loss += head->losses[i];
            for (int64_t j = 0; j < hidden; j++)
                d_states[job.terms[i].token * hidden + j] += head->states[i * hidden + j];
        }
    }
    return loss;
}
