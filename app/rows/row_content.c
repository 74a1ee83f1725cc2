#include "rows/row_content.h"

static rsp_status fetch_piece(row_content *c, const piece *p, bool ignores_labels) {
    rsp_range held = {p->tokens.start + (p->behind_holder ? p->prompt : 0), p->tokens.end};
    int64_t entry = c->targets.count, entries = rsp_length(p->targets);
    RSP_TRY(RSP_RESERVE(c->ids, rsp_length(held) + 1));
    RSP_TRY(corpus_ids(p->data, &p->record, held, c->ids.items + c->ids.count));
    c->ids.count += rsp_length(held);
    RSP_TRY(RSP_RESERVE(c->targets, entries + 1));
    RSP_TRY((ignores_labels ? corpus_ids : corpus_labels)(p->data, &p->record, p->targets,
                                                          c->targets.items + entry));
    c->targets.count += entries;
    for (policy which = 0; which < POLICIES; which++) {
        if (!p->record.has_logprobs[which]) continue;
        RSP_TRY(RSP_RESERVE(c->logprobs[which], c->targets.count + 1));
        RSP_TRY(corpus_logprobs(p->data, &p->record, which, p->targets, c->logprobs[which].items + entry));
    }
    return RSP_OK;
}

rsp_status row_content_fetch(row_content *content, const row *whole, bool ignores_labels) {
    content->ids.count = content->targets.count = 0;
    for (int64_t i = 0; i < whole->piece_count; i++)
        RSP_TRY(fetch_piece(content, &whole->pieces[i], ignores_labels));
    return RSP_OK;
}

void row_content_free(row_content *content) {
    free(content->ids.items);
    free(content->targets.items);
    for (policy which = 0; which < POLICIES; which++) free(content->logprobs[which].items);
}
