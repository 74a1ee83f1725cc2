#include "train/stop_tokens.h"

#include "base/integer.h"

enum { SAMPLED_DOCUMENTS = 4096, SAMPLED_TOKENS = 1 << 14 };

/* A span is a run of targets: an answer, or a whole document. */
typedef struct token_count {
    int32_t targets, ends; /* how often it is a target, and how often it ends a span */
    bool is_special;
} token_count;

typedef struct tally {
    token_count *tokens; /* by id */
    int64_t spans, labelled_spans;
} tally;

/* Some templates put a line break behind their end of turn, and it is trained too. */
static void count_span(tally *t, const int32_t *labels, rsp_range span) {
    for (int64_t i = span.start; i < span.end; i++) t->tokens[labels[i]].targets++;
    int64_t last = span.end - 1;
    if (last > span.start && !t->tokens[labels[last]].is_special && t->tokens[labels[last - 1]].is_special)
        last--;
    t->tokens[labels[last]].ends++;
    t->spans++;
}

/* A bad id here stops the run when its turn comes, or never if the run ends before. */
static void count_document(tally *t, const corpus *data, const document *record, int32_t *labels) {
    rsp_range tail = {rsp_max(record->length - SAMPLED_TOKENS, 1), record->length};
    if (record->length < 2 || corpus_labels(data, record, tail, labels) != RSP_OK) return;
    for (int64_t start = 0, end; start < rsp_length(tail); start = end + 1) {
        for (end = start; end < rsp_length(tail) && labels[end] != NO_LABEL;) end++;
        if (end > start) count_span(t, labels, (rsp_range){start, end});
        t->labelled_spans += end > start && record->has_labels;
    }
}

static rsp_status count_source(tally *t, const corpus *data) {
    int32_t *labels;
    int64_t documents = corpus_documents(data), sampled = rsp_min(documents, SAMPLED_DOCUMENTS);
    rsp_status status = RSP_NEW(labels, SAMPLED_TOKENS);
    for (int64_t i = 0; status == RSP_OK && i < sampled; i++) {
        document record;
        status = corpus_document(data, rsp_cut(documents, sampled, i), &record);
        if (status == RSP_OK) count_document(t, data, &record, labels);
    }
    free(labels);
    return status;
}

/* A special token stops if it ends most spans, or mostly stands at an end. Where none is known to be special,
 * a token has to end every answer and stand nowhere else. */
static bool is_stop(const tally *t, token_count token, bool knows_special) {
    if (!knows_special) return t->labelled_spans > 1 && token.ends == t->spans && token.ends == token.targets;
    return token.is_special &&
           (2 * (int64_t)token.ends > t->spans || (token.ends > 1 && 2 * token.ends > token.targets));
}

rsp_status add_stop_tokens(model_description *model, const inventory *data, int64_t vocabulary) {
    token_list special = {0}, stops = {0};
    token_count *tokens = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(description_special_ids(model, &special));
    RSP_TRY_OR_DONE(RSP_NEW(tokens, vocabulary));
    for (int64_t i = 0; i < special.count; i++)
        if (special.items[i] >= 0 && special.items[i] < vocabulary)
            tokens[special.items[i]].is_special = true;
    for (int64_t i = 0; i < data->sources.count; i++) {
        tally t = {.tokens = tokens};
        RSP_TRY_OR_DONE(count_source(&t, data->sources.items[i].data));
        for (int32_t id = 0; id < vocabulary; id++) {
            if (is_stop(&t, tokens[id], special.count > 0)) RSP_TRY_OR_DONE(RSP_PUSH(stops, id));
            tokens[id].targets = tokens[id].ends = 0;
        }
    }
    status = description_add_stops(model, &stops);
done:
    free(special.items), free(stops.items), free(tokens);
    return status;
}
