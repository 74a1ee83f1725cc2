/* From documents and options to slices. A document's queries are cut into bands that share a right edge,
 * and each band's keys into the sink tokens and the rest, which have different left edges. */
#include "core/options.h"
#include "plan/mask.h"

/* Documents that each continue the one before them form a chain, whose keys a descendant sees as one stretch.
 */
typedef struct lineage {
    int64_t head;   /* the first document of its chain */
    int64_t chains; /* that hold its ancestors */
} lineage;

static int64_t position_shift(const rsp_document *document) {
    return document->position - document->tokens.start;
}

/* What `queries` of one document see of `keys` of the same or another, at most `ahead` positions on. */
static rsp_status add_band(rsp_mask *mask, const rsp_mask_options *options, const rsp_document *reader,
                           rsp_range queries, const rsp_document *owner, rsp_range keys, int64_t ahead) {
    int64_t offset = position_shift(owner) - position_shift(reader);
    if (options->window_right >= 0) ahead = rsp_min(ahead, options->window_right);
    rsp_slice slice = {queries.start, queries.end, keys.start, keys.end, INT64_MIN, ahead - offset, offset};
    if (options->window_left < 0) return rsp_mask_add(mask, slice);

    slice.k1 = rsp_clamp(options->sink_tokens - position_shift(owner), keys.start, keys.end);
    RSP_TRY(rsp_mask_add(mask, slice));
    slice.k0 = slice.k1, slice.k1 = keys.end, slice.lo = -options->window_left - offset;
    return rsp_mask_add(mask, slice);
}

static rsp_status add_own_keys(rsp_mask *mask, const rsp_mask_options *options, const rsp_document *document,
                               int64_t prefix) {
    int64_t start = document->tokens.start, end = document->tokens.end;
    int64_t prefix_end = options->causal ? start + prefix : end;
    for (int64_t query = start; query < end;) {
        /* Queries up to `horizon` see every key before it. */
        int64_t horizon = query < prefix_end ? prefix_end : query, band_end = horizon;
        if (options->block > 0) {
            int64_t shift = position_shift(document);
            band_end = rsp_min(rsp_round_up(query + shift + 1, options->block) - shift, end);
            horizon = rsp_max(horizon, band_end);
        }
        if (horizon == query)
            return add_band(mask, options, document, (rsp_range){query, end}, document, document->tokens, 0);
        RSP_TRY(add_band(mask, options, document, (rsp_range){query, band_end}, document,
                         (rsp_range){start, horizon}, RSP_MAX_TOKENS));
        query = band_end;
    }
    return RSP_OK;
}

static rsp_status check_options(rsp_mask_options *options) {
    if (options->window_left < -1 || options->window_right < -1)
        return RSP_FAIL(RSP_INVALID,
                        "the window (%" PRId64 ", %" PRId64 ") has a side below -1, which means unbounded",
                        options->window_left, options->window_right);
    if (options->sink_tokens < 0 || options->block < 0)
        return RSP_FAIL(RSP_INVALID, "sink_tokens (%" PRId64 ") and block (%" PRId64 ") cannot be negative",
                        options->sink_tokens, options->block);
    if (!options->causal && (options->block > 0 || options->prefixes))
        return RSP_FAIL(RSP_INVALID, "blocks and prefixes widen a causal mask, but this one is not causal");
    options->window_left = rsp_min(options->window_left, RSP_MAX_TOKENS);
    options->sink_tokens = rsp_min(options->sink_tokens, RSP_MAX_TOKENS);
    options->block = options->block == 1 ? 0 : rsp_min(options->block, RSP_MAX_TOKENS); /* 1 widens nothing */
    return RSP_OK;
}

static rsp_status add_document(rsp_mask *mask, const rsp_mask_options *options, const lineage *lineages,
                               int64_t index, int64_t length) {
    int64_t prefix = options->prefixes ? options->prefixes[index] : 0,
            parent = options->parents ? options->parents[index] : -1;
    if (length < 0) return RSP_FAIL(RSP_INVALID, "document %" PRId64 " has length %" PRId64, index, length);
    if (length > RSP_MAX_TOKENS - mask->tokens)
        return RSP_FAIL(RSP_INVALID,
                        "the documents come to more than the %" PRId64 " tokens that a mask can have",
                        RSP_MAX_TOKENS);
    if (prefix < 0 || prefix > length)
        return RSP_FAIL(RSP_INVALID,
                        "document %" PRId64 " of %" PRId64 " tokens cannot have a prefix of %" PRId64, index,
                        length, prefix);
    if (parent < -1 || parent >= index)
        return RSP_FAIL(RSP_INVALID,
                        "document %" PRId64 " continues document %" PRId64 ", which is not an earlier one",
                        index, parent);

    rsp_document document = {{mask->tokens, mask->tokens + length}, 0};
    for (; parent >= 0; parent = options->parents[lineages[parent].head]) {
        const rsp_document *ancestor = &mask->documents.items[parent];
        if (parent == options->parents[index])
            document.position = ancestor->position + rsp_length(ancestor->tokens);
        rsp_range keys = {mask->documents.items[lineages[parent].head].tokens.start, ancestor->tokens.end};
        RSP_TRY(add_band(mask, options, &document, document.tokens, ancestor, keys, 0));
    }
    mask->tokens += length;
    RSP_TRY(RSP_PUSH(mask->documents, document));
    return add_own_keys(mask, options, &document, prefix);
}

/* Bad parents are left to add_document. */
static void trace_lineages(const int64_t *parents, int64_t documents, lineage *lineages) {
    for (int64_t i = 0; i < documents; i++) {
        int64_t parent = parents[i];
        lineages[i] = (lineage){i, 0};
        if (parent >= 0 && parent < i)
            lineages[i] = (lineage){parent == i - 1 ? lineages[parent].head : i,
                                    1 + lineages[lineages[parent].head].chains};
    }
}

/* Before any slice is allocated. Bad lengths are left to add_document. */
static rsp_status check_size(const int64_t *lengths, int64_t documents, const rsp_mask_options *options,
                             const lineage *lineages) {
    int64_t slices = 0;
    for (int64_t i = 0; i < documents && slices <= RSP_MAX_SLICES; i++) {
        bool has_blocks = options->block > 0 && lengths[i] > 0 && lengths[i] <= RSP_MAX_TOKENS;
        slices += has_blocks ? rsp_divide_up(lengths[i], options->block) : 1;
        if (options->parents) slices += lineages[i].chains;
    }
    if (slices <= RSP_MAX_SLICES) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "the mask is over the limit of %d slices, one for each document, block and chain of a "
                    "document's ancestors; use %s",
                    RSP_MAX_SLICES,
                    options->block > 0 ? "larger blocks or a shorter sequence"
                                       : "a sequence of fewer documents");
}

static rsp_status add_documents(rsp_mask *mask, const int64_t *lengths, int64_t documents,
                                const rsp_mask_options *given) {
    rsp_mask_options options = RSP_MASK_DEFAULTS;
    RSP_TRY(rsp_take_options(&options, given, "RSP_MASK_DEFAULTS"));
    RSP_TRY(check_options(&options));
    if (documents < 0 || (documents > 0 && !lengths))
        return RSP_FAIL(RSP_INVALID, "the lengths are NULL or their count is negative");
    lineage *lineages;
    RSP_TRY(RSP_NEW(lineages, options.parents ? documents : 0));
    if (options.parents) trace_lineages(options.parents, documents, lineages);
    rsp_status status = check_size(lengths, documents, &options, lineages);
    for (int64_t i = 0; i < documents && status == RSP_OK; i++)
        status = add_document(mask, &options, lineages, i, lengths[i]);
    free(lineages);
    RSP_TRY(status);

    /* Empty documents kept the parents' indices right, and from here on change nothing. */
    int64_t kept = 0;
    for (int64_t i = 0; i < mask->documents.count; i++)
        if (rsp_length(mask->documents.items[i].tokens) > 0)
            mask->documents.items[kept++] = mask->documents.items[i];
    mask->documents.count = kept;
    return RSP_OK;
}

rsp_status rsp_mask_from_documents(const int64_t *lengths, int64_t documents, const rsp_mask_options *options,
                                   rsp_mask **mask) {
    RSP_TRY(rsp_mask_start(mask));
    return rsp_mask_end(mask, add_documents(*mask, lengths, documents, options));
}
