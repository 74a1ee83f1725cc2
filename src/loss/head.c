#include "loss/head.h"

#include <math.h>

/* A chunk reads the whole weight, so a short one is slow: a huge vocabulary may pass the default's bytes. */
enum { CHUNK_BYTES = 56 << 20, FEWEST_CHUNK_ROWS = 96, MOST_CHUNK_ROWS = 1536, FLOAT = sizeof(float) };

static int64_t chunk_rows(int64_t bytes, int64_t hidden, int64_t vocabulary, int64_t targets) {
    int64_t fitting = (bytes ? bytes : CHUNK_BYTES) / FLOAT / rsp_max(vocabulary + hidden, 1);
    return rsp_min(rsp_clamp(fitting, bytes ? 1 : FEWEST_CHUNK_ROWS, MOST_CHUNK_ROWS), rsp_max(targets, 1));
}

int64_t rsp_head_bytes(int64_t hidden, int64_t vocabulary, int64_t targets) {
    return chunk_rows(0, hidden, vocabulary, targets) *
           ((vocabulary + hidden) * FLOAT + (int64_t)sizeof(rsp_head_row));
}

rsp_status rsp_head_reserve(rsp_head *head, int64_t hidden, int64_t vocabulary, int64_t targets) {
    if (!head || hidden < 0 || hidden > INT32_MAX || vocabulary < 1 || vocabulary > INT32_MAX)
        return RSP_FAIL(RSP_INVALID, "the head is NULL, or the vocabulary or the hidden size out of range");
    int64_t rows = chunk_rows(head->chunk_bytes, hidden, vocabulary, targets);
    int64_t floats = rows * (vocabulary + hidden);
    if (floats > head->buffer.capacity) { /* anew, so that it is aligned and never held twice */
        free(head->buffer.items);
        head->buffer.capacity = 0;
        RSP_TRY(RSP_NEW(head->buffer.items, floats));
        head->buffer.capacity = floats;
    }
    return RSP_RESERVE(head->rows, rows);
}

typedef struct chunk {
    rsp_cpu *cpu;
    const rsp_predictions *all;
    const rsp_fused_loss *loss;
    const rsp_head_gradients *gradients;
    int64_t rows;
    rsp_head_row *chosen;
    float *logits, *states; /* or their gradients */
} chunk;

static int64_t token_of(const chunk *c, int64_t row) {
    return c->all->rows ? c->all->rows[c->chosen[row].index] : c->chosen[row].index;
}

static const float *logits_of(const chunk *c, int64_t row) {
    int64_t vocabulary = c->all->vocabulary;
    return c->all->logits ? c->all->logits + token_of(c, row) * vocabulary : c->logits + row * vocabulary;
}

static void make_logits(const chunk *c) {
    int64_t hidden = c->all->hidden, vocabulary = c->all->vocabulary;
    for (int64_t row = 0; row < c->rows; row++)
        memcpy(c->states + row * hidden, c->all->states + token_of(c, row) * hidden, (size_t)hidden * FLOAT);
    rsp_cpu_gemm(c->cpu, &(rsp_gemm){c->rows, vocabulary, hidden, rsp_row_major(c->states, hidden),
                                     rsp_transposed(c->all->weight, hidden), c->logits, vocabulary, false});
}

static void forward_row(void *context, int64_t row, int thread) {
    (void)thread;
    const chunk *c = context;
    int64_t index = c->chosen[row].index;
    const float *logits = logits_of(c, row);
    rsp_softmax softmax = c->cpu->kernels->softmax_forward(logits, c->all->vocabulary, c->all->temperature);
    double target = ((double)logits[c->all->targets[index]] - softmax.maximum) / c->all->temperature;
    double lse = log(softmax.sum);
    c->chosen[row].softmax = softmax;
    if (c->loss->logprobs) c->loss->logprobs[index] = (float)(target - lse);
    if (c->loss->entropy) c->loss->entropy[index] = (float)(lse - softmax.mean);
}

static void backward_row(void *context, int64_t row, int thread) {
    (void)thread;
    const chunk *c = context;
    int64_t index = c->chosen[row].index;
    float d_logprob = c->loss->d_logprobs ? c->loss->d_logprobs[index] : 0;
    float *d_logits = c->logits + row * c->all->vocabulary;
    c->cpu->kernels->softmax_backward(d_logits, logits_of(c, row), c->all->vocabulary,
                                      &c->chosen[row].softmax, d_logprob,
                                      c->loss->d_entropy ? c->loss->d_entropy[index] : 0);
    d_logits[c->all->targets[index]] += (float)(d_logprob / c->all->temperature);
}

/* Where no callback comes between the two, the row is still in the cache. */
static void forward_and_backward_row(void *context, int64_t row, int thread) {
    forward_row(context, row, thread);
    backward_row(context, row, thread);
}

/* On one thread, since rows may share a token. */
static void add_to_tokens(const chunk *c, float *to, const float *rows, int64_t width) {
    for (int64_t row = 0; row < c->rows; row++) {
        float *restrict sums = to + token_of(c, row) * width;
        for (int64_t i = 0; i < width; i++) sums[i] += rows[row * width + i];
    }
}

static void pass_gradients_on(const chunk *c) {
    int64_t hidden = c->all->hidden, vocabulary = c->all->vocabulary;
    const rsp_head_gradients *d = c->gradients;
    if (d->logits) add_to_tokens(c, d->logits, c->logits, vocabulary);
    if (d->weight)
        rsp_cpu_gemm(c->cpu, &(rsp_gemm){vocabulary, hidden, c->rows, rsp_transposed(c->logits, vocabulary),
                                         rsp_row_major(c->states, hidden), d->weight, hidden, true});
    if (!d->states) return;
    rsp_cpu_gemm(c->cpu, &(rsp_gemm){c->rows, hidden, vocabulary, rsp_row_major(c->logits, vocabulary),
                                     rsp_row_major(c->all->weight, hidden), c->states, hidden, false});
    add_to_tokens(c, d->states, c->states, hidden);
}

rsp_status rsp_head_sweep(rsp_head *head, const rsp_predictions *all, const rsp_fused_loss *loss,
                          const rsp_head_gradients *gradients) {
    int64_t targets = 0, hidden = all->logits ? 0 : all->hidden;
    for (int64_t i = 0; i < all->count; i++) targets += all->targets[i] != RSP_NO_TARGET;
    RSP_TRY(rsp_head_reserve(head, hidden, all->vocabulary, targets));
    int64_t most = chunk_rows(head->chunk_bytes, hidden, all->vocabulary, targets);
    chunk c = {head->cpu, all, loss, gradients, .chosen = head->rows.items, .logits = head->buffer.items};
    c.states = c.logits + most * all->vocabulary;

    for (int64_t part = 0, parts = rsp_divide_up(targets, most), next = 0; part < parts; part++) {
        int64_t start = next;
        c.rows = rsp_cut(targets, parts, part + 1) - rsp_cut(targets, parts, part);
        for (int64_t row = 0; row < c.rows; next++)
            if (all->targets[next] != RSP_NO_TARGET) c.chosen[row++].index = next;
        if (!all->logits) make_logits(&c);
        rsp_cpu_run(head->cpu, c.rows, gradients && !loss->callback ? forward_and_backward_row : forward_row,
                    &c);
        if (loss->callback) {
            loss->callback(loss->context, start, next);
            rsp_cpu_run(head->cpu, c.rows, backward_row, &c);
        }
        if (gradients) pass_gradients_on(&c);
    }
    return RSP_OK;
}
