/* Counts, in a sample of each source, which tokens end the trained answers and documents. */
#include "checkpoint/stop_tokens.h"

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
    int64_t vocabulary, spans, labelled_spans;
    bool knows_special;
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

/* Bad ids are not reported here: training reports them if it gets that far. */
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

/* A special token is a stop token if it ends most spans, or mostly stands at an end. If no token is known to
 * be special, a stop token has to end every answer and appear nowhere else. */
static bool is_stop(const tally *t, token_count token) {
    if (!t->knows_special)
        return t->labelled_spans > 1 && token.ends == t->spans && token.ends == token.targets;
    return token.is_special && (2 * ((int64_t)token.ends + token.ends_before_stop) > t->spans ||
                                (token.ends > 1 && 2 * token.ends > token.targets));
}

/* Whether a token is a space or a line break, as byte-level BPE and SentencePiece spell them. */
static bool is_blank(const char *word) {
    static const char *const BLANKS[] = {"Ġ", "Ċ", "▁", "\n", "<0x0A>"};
    for (int64_t i = 0; i < RSP_COUNT(BLANKS); i++) {
        size_t length = strlen(BLANKS[i]);
        if (strncmp(word, BLANKS[i], length) == 0) word += length, i = -1;
        if (!*word) return true;
    }
    return false;
}

/* The setting is one id or a list of ids. */
static rsp_status list_stops(json *settings, int32_list *ids) {
    json *stops = json_get(settings, STOPS_SETTING);
    for (int64_t i = 0, id; i < llabs(json_length(stops)); i++)
        if (json_as_integer(json_length(stops) < 0 ? stops : json_at(stops, i), &id))
            RSP_TRY(RSP_PUSH(*ids, (int32_t)id));
    return RSP_OK;
}

/* An id outside the vocabulary gets a spare entry that nothing reads. */
static token_count *token_at(const tally *t, int64_t id) {
    return &t->tokens[id >= 0 && id < t->vocabulary ? id : t->vocabulary];
}

static void mark_special(tally *t, json *token, int64_t id) {
    if (json_is_on(token, "special")) token_at(t, id)->is_special = t->knows_special = true;
}

static rsp_status read_kinds(tally *t, json *settings, int32_list *stops) {
    json *listed = json_get(settings, "added_tokens");
    for (int64_t i = 0; i < json_length(listed); i++)
        mark_special(t, json_at(listed, i), json_integer_or(json_get(json_at(listed, i), "id"), -1));
    JSON_EACH (json_get(settings, "added_tokens_decoder"), token)
        mark_special(t, token.value, strtoll(token.key, NULL, 10));
    JSON_EACH (json_get(json_get(settings, "model"), "vocab"), word)
        if (is_blank(word.key)) token_at(t, json_integer_or(word.value, -1))->is_blank = true;
    return list_stops(settings, stops);
}

static rsp_status add_stops(tally *t, model_settings model, const dataset *data, int32_list *stops) {
    RSP_TRY(read_kinds(t, model.tokenizer, stops));
    RSP_TRY(read_kinds(t, model.tokenizer_config, stops));
    RSP_TRY(read_kinds(t, model.generation, stops));
    if (stops->count == 0) RSP_TRY(list_stops(model.config, stops));
    int64_t known = stops->count;
    for (int64_t i = 0; i < known; i++) token_at(t, stops->items[i])->stops = true;
    for (int64_t i = 0; i < data->sources.count; i++) {
        t->spans = t->labelled_spans = 0;
        RSP_TRY(count_source(t, data->sources.items[i].data));
        for (int32_t id = 0; id < t->vocabulary; id++) {
            token_count *token = &t->tokens[id];
            if (!token->stops && is_stop(t, *token)) {
                RSP_TRY(RSP_PUSH(*stops, id));
                token->stops = true;
            }
            token->targets = token->ends = token->ends_before_stop = 0;
        }
    }
    if (stops->count == known) stops->count = 0;
    return RSP_OK;
}

rsp_status find_stop_tokens(model_settings model, const dataset *data, int64_t vocabulary,
                            int32_list *stops) {
    tally t = {.vocabulary = vocabulary};
    RSP_TRY(RSP_NEW(t.tokens, vocabulary + 1));
    rsp_status status = add_stops(&t, model, data, stops);
    free(t.tokens);
    return status;
}
