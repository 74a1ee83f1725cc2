/* From documents and options to slices. A document's queries are cut into bands that share a right edge,
 * and each band's keys into the sink tokens and the rest, which have different left edges. */
#include "core/options.h"
#include "plan/mask.h"

/* Documents that each continue the one before them form a chain, whose keys a descendant sees as one stretch.
 */
typedef struct lineage {
    int64_t head;   /* the first document of its chain */
    int64_t chains; /* that hold its ancestors */
    int64_t
        kept; /* its index once empty documents are dropped, or that of its nearest ancestor with tokens */
} lineage;

static int64_t position_shift(const rsp_document *document) {
    return document->position - document->tokens.start;
}

/* What `queries` of one document see of `keys` of the same or another, at most `ahead` positions on. */
static rsp_status add_window(rsp_mask *mask, const rsp_mask_options *options, const rsp_document *reader,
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

/* The tokens of `document` whose positions lie in the same stretch of `size` as `position`. */
static rsp_range stretch_around(const rsp_document *document, int64_t position, int64_t size) {
    int64_t start = position / size * size - position_shift(document);
    return (rsp_range){start, start + size};
}

/* The same, chunk by chunk. Only a document's first chunk reaches into its ancestors. */
static rsp_status add_band(rsp_mask *mask, const rsp_mask_options *options, const rsp_document *reader,
                           rsp_range queries, const rsp_document *owner, rsp_range keys, int64_t ahead) {
    if (options->chunk == 0) return add_window(mask, options, reader, queries, owner, keys, ahead);
    while (queries.start < queries.end) {
        int64_t position = queries.start + position_shift(reader);
        rsp_range near = rsp_intersect(queries, stretch_around(reader, position, options->chunk)),
                  seen = rsp_intersect(keys, stretch_around(owner, position, options->chunk));
        if (seen.start >= seen.end) break;
        RSP_TRY(add_window(mask, options, reader, near, owner, seen, ahead));
        queries.start = near.end;
    }
    return RSP_OK;
}

/* Queries that see every key before `horizon`. If that is their first, they are causal instead. */
typedef struct band {
    rsp_range queries;
    int64_t horizon;
} band;

/* Takes account of a range whose tokens all see each other. */
static void widen(band *b, rsp_range range) {
    if (range.end <= b->queries.start) return;
    bool is_inside = range.start <= b->queries.start;
    b->queries.end = rsp_min(b->queries.end, is_inside ? range.end : range.start);
    if (is_inside) b->horizon = rsp_max(b->horizon, range.end);
}

static rsp_status add_own_keys(rsp_mask *mask, const rsp_mask_options *options, const rsp_document *document,
                               int64_t prefix) {
    const rsp_range tokens = document->tokens, *spans = (const rsp_range *)options->spans;
    for (int64_t query = tokens.start; query < tokens.end;) {
        band b = {{query, tokens.end}, query};
        widen(&b, (rsp_range){tokens.start, options->causal ? tokens.start + prefix : tokens.end});
        if (options->block > 0)
            widen(&b, rsp_intersect(tokens, stretch_around(document, query + position_shift(document),
                                                           options->block)));
        int64_t span = RSP_FIRST_ABOVE(spans, options->span_count, end, query);
        if (span < options->span_count) widen(&b, spans[span]);
        if (b.horizon > tokens.end)
            return RSP_FAIL(RSP_INVALID, "span %" PRId64 " goes past its document's end at %" PRId64, span,
                            tokens.end);
        bool is_causal = b.horizon == query;
        RSP_TRY(add_band(mask, options, document, b.queries, document,
                         (rsp_range){tokens.start, is_causal ? tokens.end : b.horizon},
                         is_causal ? 0 : RSP_MAX_TOKENS));
        query = b.queries.end;
    }
    return RSP_OK;
}

static rsp_status check_spans(const rsp_mask_options *options) {
    if (options->span_count < 0 || (options->span_count > 0 && !options->spans))
        return RSP_FAIL(RSP_INVALID, "the spans are NULL or their count is negative");
    const rsp_range *spans = (const rsp_range *)options->spans;
    for (int64_t i = 0; i < options->span_count; i++)
        if (spans[i].start < (i > 0 ? spans[i - 1].end : 0) || spans[i].end <= spans[i].start)
            return RSP_FAIL(RSP_INVALID,
                            "span %" PRId64 " is [%" PRId64 ", %" PRId64 "), but spans must have tokens, and "
                            "ascend from 0 without overlap",
                            i, spans[i].start, spans[i].end);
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
    if (options->chunk < 0)
        return RSP_FAIL(RSP_INVALID, "chunk (%" PRId64 ") cannot be negative", options->chunk);
    if (!options->causal && (options->block > 0 || options->prefixes || options->span_count > 0))
        return RSP_FAIL(RSP_INVALID,
                        "spans, blocks and prefixes widen a causal mask, but this one is not causal");
    options->chunk = rsp_min(options->chunk, RSP_MAX_TOKENS);
    options->window_left = rsp_min(options->window_left, RSP_MAX_TOKENS);
    options->sink_tokens = rsp_min(options->sink_tokens, RSP_MAX_TOKENS);
    options->block = options->block == 1 ? 0 : rsp_min(options->block, RSP_MAX_TOKENS); /* 1 widens nothing */
    return check_spans(options);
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

    rsp_document document = {{mask->tokens, mask->tokens + length}, 0, parent};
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
        lineages[i] = (lineage){.head = i};
        if (parent >= 0 && parent < i)
            lineages[i] = (lineage){.head = parent == i - 1 ? lineages[parent].head : i,
                                    .chains = 1 + lineages[lineages[parent].head].chains};
    }
}

/* Before any slice is allocated. Bad lengths are left to add_document. */
static rsp_status check_size(const int64_t *lengths, int64_t documents, const rsp_mask_options *options,
                             const lineage *lineages) {
    int64_t slices = 2 * options->span_count;
    for (int64_t i = 0; i < documents && slices <= RSP_MAX_SLICES; i++) {
        int64_t length = lengths[i] > 0 && lengths[i] <= RSP_MAX_TOKENS ? lengths[i] : 1;
        slices += options->block > 0 ? rsp_divide_up(length, options->block) : 1;
        if (options->chunk > 0) slices += (length - 1) / options->chunk;
        if (options->parents) slices += lineages[i].chains;
    }
    if (slices <= RSP_MAX_SLICES) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "the mask is over the limit of %d slices, one for each document, block, chunk and chain "
                    "of a document's ancestors, and two for a span; use %s",
                    RSP_MAX_SLICES,
                    options->block > 0 || options->chunk > 0 ? "larger blocks or a shorter sequence"
                                                             : "a sequence of fewer documents");
}

/* Empty documents kept the parents' indices right, and from here on change nothing. */
static void drop_empty_documents(rsp_mask *mask, lineage *lineages, bool has_parents) {
    int64_t kept = 0;
    for (int64_t i = 0; i < mask->documents.count; i++) {
        rsp_document document = mask->documents.items[i];
        bool has_tokens = rsp_length(document.tokens) > 0;
        if (document.parent >= 0) document.parent = lineages[document.parent].kept;
        if (has_parents) lineages[i].kept = has_tokens ? kept : document.parent;
        if (has_tokens) mask->documents.items[kept++] = document;
    }
    mask->documents.count = kept;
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
    if (status == RSP_OK) drop_empty_documents(mask, lineages, options.parents);
    free(lineages);
    RSP_TRY(status);
    if (options.span_count > 0 && options.spans[2 * options.span_count - 1] > mask->tokens)
        return RSP_FAIL(RSP_INVALID, "the last span goes past the mask's %" PRId64 " tokens", mask->tokens);
    return RSP_OK;
}

rsp_status rsp_mask_from_documents(const int64_t *lengths, int64_t documents, const rsp_mask_options *options,
                                   rsp_mask **mask) {
    RSP_TRY(rsp_mask_start(mask));
    return rsp_mask_end(mask, add_documents(*mask, lengths, documents, options));
}
