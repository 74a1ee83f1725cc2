#include "train/stop_tokens.h"

#include "base/integer.h"

enum { SAMPLED_DOCUMENTS = 4096, SAMPLED_TOKENS = 1 << 14 };

/* A span is a run of targets: an answer, or a whole document. */
typedef struct token_count {
    int32_t targets, ends;    /* how often it is a target, and how often it ends a span */
    int32_t ends_before_stop; /* or is followed there only by white space and a token that stops already */
    bool is_special, is_blank, stops;
} token_count;

typedef struct tally {
    token_count *tokens; /* by id */
    int64_t spans, labelled_spans;
} tally;

/* Some templates put line breaks behind their end of turn, and they are trained too. */
static int64_t skip_blanks(const tally *t, const int32_t *labels, int64_t first, int64_t last) {
    while (last > first && t->tokens[labels[last]].is_blank) last--;
    return last;
}

static void count_span(tally *t, const int32_t *labels, rsp_range span) {
    for (int64_t i = span.start; i < span.end; i++) t->tokens[labels[i]].targets++;
    int64_t last = skip_blanks(t, labels, span.start, span.end - 1);
    t->tokens[labels[last]].ends++;
    if (last > span.start && t->tokens[labels[last]].stops && t->tokens[labels[last - 1]].is_blank)
        t->tokens[labels[skip_blanks(t, labels, span.start, last - 1)]].ends_before_stop++;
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
    return token.is_special && (2 * ((int64_t)token.ends + token.ends_before_stop) > t->spans ||
                                (token.ends > 1 && 2 * token.ends > token.targets));
}

static bool is_in_vocabulary(const token_list *ids, int64_t i, int64_t vocabulary) {
    return ids->items[i] >= 0 && ids->items[i] < vocabulary;
}

static rsp_status find_stops(const inventory *data, token_count *tokens, int64_t vocabulary,
                             token_kinds *kinds) {
    for (int64_t i = 0; i < kinds->special.count; i++)
        if (is_in_vocabulary(&kinds->special, i, vocabulary))
            tokens[kinds->special.items[i]].is_special = true;
    for (int64_t i = 0; i < kinds->blank.count; i++)
        if (is_in_vocabulary(&kinds->blank, i, vocabulary)) tokens[kinds->blank.items[i]].is_blank = true;
    for (int64_t i = 0; i < kinds->stops.count; i++)
        if (is_in_vocabulary(&kinds->stops, i, vocabulary)) tokens[kinds->stops.items[i]].stops = true;
    for (int64_t i = 0; i < data->sources.count; i++) {
        tally t = {.tokens = tokens};
        RSP_TRY(count_source(&t, data->sources.items[i].data));
        for (int32_t id = 0; id < vocabulary; id++) {
            token_count *token = &tokens[id];
            if (!token->stops && is_stop(&t, *token, kinds->special.count > 0)) {
                RSP_TRY(RSP_PUSH(kinds->stops, id));
                token->stops = true;
            }
            token->targets = token->ends = token->ends_before_stop = 0;
        }
    }
    return RSP_OK;
}

rsp_status add_stop_tokens(model_description *model, const inventory *data, int64_t vocabulary) {
    token_kinds kinds = {0};
    token_count *tokens = NULL;
    rsp_status status = description_token_kinds(model, &kinds);
    int64_t known = kinds.stops.count;
    if (status == RSP_OK) status = RSP_NEW(tokens, vocabulary);
    if (status == RSP_OK) status = find_stops(data, tokens, vocabulary, &kinds);
    if (status == RSP_OK && kinds.stops.count > known) status = description_set_stops(model, &kinds.stops);
    free(kinds.special.items), free(kinds.blank.items), free(kinds.stops.items), free(tokens);
    return status;
}
