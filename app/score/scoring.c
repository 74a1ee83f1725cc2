#include "score/scoring.h"

#include <math.h>

#include "base/clock.h"
#include "io/file.h"
#include "score/perplexity.h"
#include "score/printing.h"

enum { SECONDS_BETWEEN_REPORTS = 10 };

typedef struct rank_state {
    const scoring *run;
    const corpus *data;
    rsp_group *group;
    learner learner;
    packer rows;
    float *logprobs, *entropy; /* of a row, by entry */
    /* On rank 0. */
    int32_t *labels; /* of a piece */
    scores open;     /* of the first record that is not printed yet */
    int64_t printed;
    perplexity perplexity;
} rank_state;

/* A record without a token is in no row. */
static rsp_status print_up_to(rank_state *r, int64_t end) {
    for (; r->printed < end; r->printed++) {
        RSP_TRY(print_scores(r->run->stream, r->data, r->printed, &r->open, r->run->add));
        r->open.logprobs.count = r->open.entropy.count = 0;
    }
    return RSP_OK;
}

static rsp_status take_piece(rank_state *r, const piece *p, const float *logprobs, const float *entropy) {
    RSP_TRY(print_up_to(r, p->index));
    RSP_TRY(corpus_labels(r->data, &p->record, p->targets, r->labels));
    for (int64_t i = 0, at = p->targets.start; at < p->targets.end; i++, at++) {
        if (!isfinite(logprobs[i]) || !isfinite(entropy[i])) {
            DOCUMENT_FAIL(&p->record, "a log-prob or entropy is not finite; are the model's weights?");
            return RSP_SYSTEM;
        }
        RSP_TRY(RSP_PUSH(r->open.logprobs, logprobs[i]));
        RSP_TRY(RSP_PUSH(r->open.entropy, entropy[i]));
        if (r->labels[i] != NO_LABEL) perplexity_add(&r->perplexity, at - p->tokens.start, logprobs[i]);
    }
    return print_up_to(r, p->index + (p->tokens.end == p->record.length));
}

static rsp_status take_row(rank_state *r, const row *whole) {
    for (int64_t i = 0, entry = 0; i < whole->piece_count; entry += rsp_length(whole->pieces[i++].targets))
        RSP_TRY(take_piece(r, &whole->pieces[i], r->logprobs + entry, r->entropy + entry));
    return fflush(r->run->stream) == 0 ? RSP_OK : FILE_FAIL("write to", r->run->path);
}

static rsp_status fetch_row(rank_state *r) {
    RSP_TRY(packer_next_step(&r->rows));
    return runner_prepare(&r->learner.runner, r->rows.rows.items);
}

static rsp_status score_next_row(rank_state *r) {
    const row_loss *loss = &r->learner.runner.loss;
    RSP_TRY(rsp_group_agree(r->group, fetch_row(r)));
    RSP_TRY(runner_predict(&r->learner.runner));
    RSP_TRY(rsp_terms_unshard(r->group, loss->terms, loss->logprobs, sizeof(float), r->logprobs));
    RSP_TRY(rsp_terms_unshard(r->group, loss->terms, loss->entropy, sizeof(float), r->entropy));
    return rsp_group_agree(r->group,
                           rsp_group_rank(r->group) == 0 ? take_row(r, r->rows.rows.items) : RSP_OK);
}

static rsp_status set_up(rank_state *r) {
    int64_t entries = inventory_most_row_tokens(r->run->data);
    RSP_TRY(RSP_NEW(r->logprobs, entries));
    RSP_TRY(RSP_NEW(r->entropy, entries));
    RSP_TRY(RSP_NEW(r->labels, entries));
    return packer_init(&r->rows, r->run->data);
}

static rsp_status score(rank_state *r) {
    bool leads = rsp_group_rank(r->group) == 0;
    RSP_TRY(learner_init(&r->learner, r->group, &r->run->learner));
    RSP_TRY(rsp_group_agree(r->group, set_up(r)));
    double start = rsp_seconds(), reported = start;
    for (int64_t done = 1, tokens = 0, is_over = r->run->data->tokens == 0; !is_over; done++) {
        RSP_TRY(score_next_row(r));
        tokens += r->rows.rows.items->tokens, is_over = packer_ended_pass(&r->rows);
        if (!leads || (!is_over && rsp_seconds() < reported + SECONDS_BETWEEN_REPORTS)) continue;
        reported = rsp_seconds();
        fprintf(stderr, "row %" PRId64 "/%" PRId64 "  %.0f tokens/s\n", done, is_over ? done : r->run->rows,
                (double)tokens / (reported - start));
    }
    if (leads) perplexity_print(&r->perplexity, stderr);
    return rsp_group_agree(r->group, leads ? print_up_to(r, corpus_documents(r->data)) : RSP_OK);
}

rsp_status score_rank(rsp_group *group, void *context) {
    const scoring *run = context;
    rank_state r = {.run = run, .data = run->data->sources.items[0].data, .group = group};
    rsp_status status = score(&r);
    free(r.logprobs);
    free(r.entropy);
    free(r.labels);
    packer_free(&r.rows);
    free(r.open.logprobs.items);
    free(r.open.entropy.items);
    learner_free(&r.learner);
    return status;
}
