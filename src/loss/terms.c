/* Which rank owns which term, and arrays by entry to arrays by term and back. */
#include "loss/terms.h"

#include "plan/layout.h"

static rsp_status count_entries(const rsp_layout *layout, const rsp_response *responses, int64_t samples,
                                int64_t *entries) {
    if (samples < 0 || (samples > 0 && !responses))
        return RSP_FAIL(RSP_INVALID, "the responses are NULL or their count is negative");
    for (int64_t i = 0; i < samples; i++) {
        rsp_response r = responses[i];
        /* The last target is only predicted, so it need not be in the sequence. */
        if (r.start < 0 || r.length < 0 || r.start > layout->tokens ||
            r.length > layout->tokens + 1 - r.start)
            return RSP_FAIL(RSP_INVALID,
                            "response %" PRId64 " has %" PRId64 " tokens from %" PRId64
                            ", but the sequence has %" PRId64,
                            i, r.length, r.start, layout->tokens);
        if (r.length > 0 && (r.after < 0 || r.after >= r.start))
            return RSP_FAIL(RSP_INVALID,
                            "response %" PRId64 " starts at %" PRId64 " and follows token %" PRId64
                            "; it needs a prompt of at least one token before it",
                            i, r.start, r.after);
        *entries += r.length;
    }
    return RSP_OK;
}

static int64_t predictor(rsp_response response, int64_t place) {
    return place == 0 ? response.after : response.start + place - 1;
}

static int64_t run_of(const rsp_layout *layout, int64_t token) {
    return RSP_FIRST_ABOVE(layout->by_start, layout->run_count, end, token);
}

static void find_owners(rsp_terms *t, const rsp_layout *layout, const rsp_response *responses,
                        const bool *mask) {
    for (int64_t sample = 0, entry = 0; sample < t->summary.samples; sample++) {
        rsp_response r = responses[sample];
        t->responses_hash = rsp_hash_bytes(t->responses_hash, &r, sizeof r);
        for (int64_t place = 0; place < r.length; place++, entry++) {
            t->owners[entry] = RSP_MASKED;
            if (mask && !mask[entry]) continue;
            t->owners[entry] = layout->by_start[run_of(layout, predictor(r, place))].rank;
            t->first_term[t->owners[entry] + 1]++;
            t->responses_hash = rsp_hash(t->responses_hash, (uint64_t)entry);
        }
    }
    t->summary.count = t->first_term[t->rank + 1];
    for (int rank = 0; rank < t->degree; rank++) t->first_term[rank + 1] += t->first_term[rank];
    t->summary.targets = t->first_term[t->degree];
}

static rsp_status list_own_terms(rsp_terms *t, const rsp_layout *layout, const rsp_response *responses) {
    rsp_terms_summary *s = &t->summary;
    int64_t *shifts; /* from a token to its row, for the rank's own runs in ascending order */
    RSP_TRY(RSP_NEW(t->memory, 3 * s->count + s->samples));
    RSP_TRY(RSP_NEW(shifts, layout->run_count));
    for (int64_t i = layout->first_run[t->rank], row = 0; i < layout->first_run[t->rank + 1]; i++) {
        rsp_run run = layout->by_rank[i];
        shifts[run_of(layout, run.start)] = row - run.start;
        row += run.end - run.start;
    }
    int64_t *rows = t->memory, *samples = rows + s->count, *entries = samples + s->count,
            *targets = entries + s->count;
    s->row_of = rows, s->sample_of = samples, s->entry_of = entries, s->sample_targets = targets;
    for (int64_t sample = 0, entry = 0; sample < s->samples; sample++) {
        for (int64_t place = 0; place < responses[sample].length; place++, entry++) {
            targets[sample] += t->owners[entry] != RSP_MASKED;
            if (t->owners[entry] != t->rank) continue;
            int64_t token = predictor(responses[sample], place);
            *rows++ = token + shifts[run_of(layout, token)], *samples++ = sample, *entries++ = entry;
        }
    }
    free(shifts);
    return RSP_OK;
}

rsp_status rsp_terms_create(const rsp_layout *layout, int rank, const rsp_response *responses,
                            int64_t samples, const bool *loss_mask, rsp_terms **terms) {
    *terms = NULL;
    if (!layout) return RSP_FAIL(RSP_INVALID, "the layout is NULL");
    if (rank < 0 || rank >= layout->degree)
        return RSP_FAIL(RSP_INVALID, "a layout of degree %d has no rank %d", layout->degree, rank);
    int64_t entries = 0;
    RSP_TRY(count_entries(layout, responses, samples, &entries));
    rsp_terms *t;
    rsp_status status;
    RSP_TRY(RSP_NEW(t, 1));
    *t = (rsp_terms){.summary = {.samples = samples, .entries = entries},
                     .layout_hash = layout->hash,
                     .rank = rank,
                     .degree = layout->degree};
    RSP_TRY_OR_DONE(RSP_NEW(t->owners, entries));
    RSP_TRY_OR_DONE(RSP_NEW(t->first_term, t->degree + 1));
    find_owners(t, layout, responses, loss_mask);
    RSP_TRY_OR_DONE(list_own_terms(t, layout, responses));
    *terms = t, t = NULL;
done:
    rsp_terms_destroy(t);
    return status;
}

void rsp_terms_destroy(rsp_terms *terms) {
    if (!terms) return;
    free(terms->owners);
    free(terms->first_term);
    free(terms->memory);
    free(terms);
}

const rsp_terms_summary *rsp_terms_summarize(const rsp_terms *terms) { return &terms->summary; }

rsp_status rsp_terms_check_items(const rsp_group *group, const rsp_terms *terms, const char *call,
                                 rsp_check_item *items) {
    int rank = group ? group->rank : 0, degree = group ? group->degree : 1;
    if (!terms) return RSP_FAIL(RSP_INVALID, "the terms are NULL");
    if (terms->rank != rank || terms->degree != degree)
        return RSP_FAIL(RSP_INVALID, "the terms are for rank %d of %d, but this is rank %d of %d",
                        terms->rank, terms->degree, rank, degree);
    items[0] = (rsp_check_item){call, RSP_ITEM_HASH, .hash = rsp_hash_bytes(0, call, (int64_t)strlen(call))};
    items[1] = (rsp_check_item){"the number of samples", RSP_ITEM_INTEGER, .integer = terms->summary.samples};
    items[2] = (rsp_check_item){"the number of targets", RSP_ITEM_INTEGER, .integer = terms->summary.targets};
    items[3] =
        (rsp_check_item){"the responses or their loss masks", RSP_ITEM_HASH, .hash = terms->responses_hash};
    items[4] = (rsp_check_item){"the layout", RSP_ITEM_HASH, .hash = terms->layout_hash};
    return RSP_OK;
}

static rsp_status check_arrays(const rsp_terms *terms, const void *by_entry, int64_t item_bytes,
                               const void *by_term) {
    if (!terms || item_bytes < 1 || (!by_entry && terms->summary.entries > 0) ||
        (!by_term && terms->summary.count > 0))
        return RSP_FAIL(RSP_INVALID, "the terms, both arrays and at least one byte an item are needed");
    return RSP_OK;
}

rsp_status rsp_terms_shard(const rsp_terms *terms, const void *by_entry, int64_t item_bytes, void *by_term) {
    RSP_TRY(check_arrays(terms, by_entry, item_bytes, by_term));
    for (int64_t i = 0; i < terms->summary.count; i++)
        memcpy((char *)by_term + i * item_bytes,
               (const char *)by_entry + terms->summary.entry_of[i] * item_bytes, (size_t)item_bytes);
    return RSP_OK;
}

/* `all` has room for the ranks' arrays by term, one after the other, and `offsets` for their bounds. */
static rsp_status gather(rsp_group *group, const rsp_terms *terms, const void *by_term, int64_t item_bytes,
                         char *by_entry, char *all, int64_t *offsets) {
    for (int rank = 0; rank <= terms->degree; rank++) offsets[rank] = terms->first_term[rank] * item_bytes;
    if (by_term) memcpy(all + offsets[terms->rank], by_term, (size_t)(terms->summary.count * item_bytes));
    if (group) RSP_TRY(rsp_all_gather_at(group, all, offsets));
    for (int64_t entry = 0; entry < terms->summary.entries; entry++, by_entry += item_bytes) {
        int owner = terms->owners[entry];
        memset(by_entry, 0, (size_t)item_bytes);
        if (owner == RSP_MASKED) continue;
        memcpy(by_entry, all + offsets[owner], (size_t)item_bytes);
        offsets[owner] += item_bytes;
    }
    return RSP_OK;
}

rsp_status rsp_terms_unshard(rsp_group *group, const rsp_terms *terms, const void *by_term,
                             int64_t item_bytes, void *by_entry) {
    rsp_check_item items[RSP_TERMS_ITEMS + 1] = {
        [RSP_TERMS_ITEMS] = {"the bytes an item", RSP_ITEM_INTEGER, .integer = item_bytes}};
    char *all = NULL;
    rsp_status status = rsp_terms_check_items(group, terms, "rsp_terms_unshard", items);
    if (status == RSP_OK) status = check_arrays(terms, by_entry, item_bytes, by_term);
    if (status == RSP_OK && !(all = rsp_allocate(terms->summary.targets, (size_t)item_bytes)))
        status = RSP_NO_MEMORY;
    status = rsp_check_consistency(group, status, items, RSP_COUNT(items));
    int64_t alone[2];
    if (status == RSP_OK && all)
        status = gather(group, terms, by_term, item_bytes, by_entry, all, group ? group->offsets : alone);
    free(all);
    return status;
}
