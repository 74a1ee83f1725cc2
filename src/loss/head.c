#include "loss/head.h"

#include <math.h>

/* A chunk reads the whole weight, so a short one is slow: a huge vocabulary may pass the default's bytes. */
enum { CHUNK_BYTES = 56 << 20, FEWEST_CHUNK_ROWS = 96, MOST_CHUNK_ROWS = 1536, FLOAT = sizeof(float) };

static int64_t chunk_rows(int64_t bytes, int64_t hidden, int64_t vocabulary, int64_t targets) {
    int64_t fitting = (bytes ? bytes : CHUNK_BYTES) / FLOAT / (vocabulary + hidden);
    return rsp_min(rsp_clamp(fitting, bytes ? 1 : FEWEST_CHUNK_ROWS, MOST_CHUNK_ROWS), rsp_max(targets, 1));
}

int64_t rsp_head_bytes(int64_t hidden, int64_t vocabulary, int64_t most_targets) {
    return chunk_rows(0, hidden, vocabulary, most_targets) *
           ((vocabulary + hidden) * FLOAT + (int64_t)sizeof(int64_t));
}

rsp_status rsp_head_reserve(rsp_head *head, int64_t hidden, int64_t vocabulary, int64_t most_targets) {
    int64_t rows = chunk_rows(head->chunk_bytes, hidden, vocabulary, most_targets);
    int64_t floats = rows * (vocabulary + hidden);
    if (floats > head->room.capacity) { /* anew, so that it is aligned and never held twice */
        free(head->room.items);
        head->room.capacity = 0;
        RSP_TRY(RSP_NEW(head->room.items, floats));
        head->room.capacity = floats;
    }
    return RSP_RESERVE(head->chosen, rows);
}

void rsp_head_free(rsp_head *head) {
    free(head->room.items);
    free(head->chosen.items);
}

typedef struct chunk {
    rsp_cpu *cpu;
    const rsp_predictions *all;
    rsp_judge *judge;
    void *context;
    const rsp_head_gradients *gradients;
    int64_t rows;
    int64_t *chosen;        /* each row's index among the targets */
    float *logits, *states; /* or their gradients */
} chunk;

static int64_t token_of(const chunk *c, int64_t row) {
    return c->all->rows ? c->all->rows[c->chosen[row]] : c->chosen[row];
}

static void make_logits(const chunk *c) {
    int64_t hidden = c->all->hidden, vocabulary = c->all->vocabulary;
    for (int64_t row = 0; row < c->rows; row++)
        memcpy(c->states + row * hidden, c->all->states + token_of(c, row) * hidden, (size_t)hidden * FLOAT);
    c->cpu->kernels->product(
        c->cpu, &(rsp_product){c->rows, vocabulary, hidden, rsp_by_rows(c->states, hidden),
                               rsp_transposed(c->all->weight, hidden), c->logits, vocabulary, false});
}

static void judge_row(void *context, int64_t row, int thread) {
    (void)thread;
    const chunk *c = context;
    const rsp_predictions *all = c->all;
    int64_t target = all->targets[c->chosen[row]];
    float *room = c->logits + row * all->vocabulary;
    const float *logits = all->logits ? all->logits + token_of(c, row) * all->vocabulary : room;
    rsp_softmax softmax = c->cpu->kernels->softmax_forward(logits, all->vocabulary, all->temperature);
    double chosen = ((double)logits[target] - softmax.maximum) / all->temperature, lse = log(softmax.sum);
    rsp_score d =
        c->judge(c->context, c->chosen[row], (rsp_score){(float)(chosen - lse), (float)(lse - softmax.mean)});
    if (!c->gradients) return;
    c->cpu->kernels->softmax_backward(room, logits, all->vocabulary, &softmax, d.logprob, d.entropy);
    room[target] += (float)(d.logprob / all->temperature);
}

/* In turn, since rows may share a token. */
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
        c->cpu->kernels->product(
            c->cpu, &(rsp_product){vocabulary, hidden, c->rows, rsp_transposed(c->logits, vocabulary),
                                   rsp_by_rows(c->states, hidden), d->weight, hidden, true});
    if (!d->states) return;
    c->cpu->kernels->product(c->cpu,
                             &(rsp_product){c->rows, hidden, vocabulary, rsp_by_rows(c->logits, vocabulary),
                                            rsp_by_rows(c->all->weight, hidden), c->states, hidden, false});
    add_to_tokens(c, d->states, c->states, hidden);
}

rsp_status rsp_head_sweep(rsp_head *head, const rsp_predictions *all, rsp_judge *judge, void *context,
                          const rsp_head_gradients *gradients) {
    int64_t targets = 0, hidden = all->logits ? 0 : all->hidden;
    for (int64_t i = 0; i < all->count; i++) targets += all->targets[i] != RSP_NO_TARGET;
    RSP_TRY(rsp_head_reserve(head, hidden, all->vocabulary, targets));
    int64_t most = chunk_rows(head->chunk_bytes, hidden, all->vocabulary, targets);
    chunk c = {
        head->cpu, all, judge, context, gradients, .chosen = head->chosen.items, .logits = head->room.items};
    c.states = c.logits + most * all->vocabulary;

    for (int64_t part = 0, parts = rsp_divide_up(targets, most), next = 0; part < parts; part++) {
        c.rows = rsp_cut(targets, parts, part + 1) - rsp_cut(targets, parts, part);
        for (int64_t row = 0; row < c.rows; next++)
            if (all->targets[next] != RSP_NO_TARGET) c.chosen[row++] = next;
        if (!all->logits) make_logits(&c);
        rsp_pool_run(head->cpu->pool, c.rows, judge_row, &c);
        if (gradients) pass_gradients_on(&c);
    }
    return RSP_OK;
}
