/* The whole-documents layout. A short document that one rank holds whole causes no exchange, whichever rank
 * that is. So the short documents are taken out and pooled, the long ones and the pool are balanced, and the
 * short ones are then dealt into the room that each rank's share of the pool leaves. */
#include "plan/balance.h"

typedef struct long_document {
    rsp_range packed; /* among the long documents' tokens */
    int64_t shift;    /* from there to its own */
} long_document;

typedef struct short_document {
    int64_t minus_length, start;
} short_document;

typedef struct room {
    int64_t tokens;
    int rank;
} room;

typedef struct dealer {
    const rsp_mask *first;
    int64_t degree, extra_tokens, long_tokens;
    RSP_LIST(long_document) long_documents;
    RSP_LIST(short_document) short_documents;
    rsp_mask *long_masks; /* each mask's blocks on the long documents */
    rsp_weighted_mask *weighted;
    rsp_pool pool;
    rsp_run_list balanced;
    room *rooms; /* by rank at first, and then a heap with the largest on top */
} dealer;

static int64_t work_of(const rsp_mask *mask, rsp_range queries) {
    rsp_range near = rsp_blocks_near(mask->blocks.items, mask->blocks.count, queries);
    int64_t work = 0;
    rsp_block part;
    for (int64_t i = near.start; i < near.end; i++)
        if (rsp_block_clip(&mask->blocks.items[i], queries, RSP_ALL_ROWS, &part))
            work += rsp_block_work(&part);
    return work;
}

/* A document is short if it has at most half of a rank's tokens, and half of its work. */
static rsp_status sort_out_documents(dealer *d) {
    int64_t most_tokens = d->first->tokens / d->degree / 2,
            most_work = work_of(d->first, RSP_ALL_ROWS) / d->degree / 2;
    for (int64_t i = 0; i < d->first->documents.count; i++) {
        rsp_range tokens = d->first->documents.items[i].tokens;
        int64_t length = rsp_length(tokens);
        if (length <= most_tokens && work_of(d->first, tokens) <= most_work) {
            RSP_TRY(RSP_PUSH(d->short_documents, (short_document){-length, tokens.start}));
            d->pool.tokens += length;
            continue;
        }
        RSP_TRY(RSP_PUSH(d->long_documents, (long_document){{d->long_tokens, d->long_tokens + length},
                                                            tokens.start - d->long_tokens}));
        d->long_tokens += length;
    }
    return RSP_OK;
}

/* Moves a mask's blocks to the long documents' packed places. What is left of its work is the pool's. */
static rsp_status pack_blocks(dealer *d, rsp_weighted_mask given, rsp_mask *packed) {
    const rsp_block_list *blocks = &given.mask->blocks;
    int64_t work = work_of(given.mask, RSP_ALL_ROWS);
    packed->tokens = d->long_tokens;

    for (int64_t i = 0; i < d->long_documents.count; i++) {
        long_document document = d->long_documents.items[i];
        rsp_range tokens = {document.packed.start + document.shift, document.packed.end + document.shift};
        rsp_range near = rsp_blocks_near(blocks->items, blocks->count, tokens);
        for (int64_t j = near.start; j < near.end; j++) {
            rsp_block part;
            if (!rsp_block_clip(&blocks->items[j], tokens, RSP_ALL_ROWS, &part)) continue;
            work -= rsp_block_work(&part);
            part.slice.q0 -= document.shift, part.slice.q1 -= document.shift, part.q_row -= document.shift;
            part.slice.k0 -= document.shift, part.slice.k1 -= document.shift, part.k_row -= document.shift;
            RSP_TRY(RSP_PUSH(packed->blocks, part));
        }
    }
    d->pool.work += (double)given.layers * (double)work;
    return RSP_OK;
}

static rsp_status place_long_documents(dealer *d, rsp_run_list *runs) {
    const long_document *documents = d->long_documents.items;
    for (int64_t i = 0; i < d->balanced.count; i++) {
        rsp_run run = d->balanced.items[i];
        d->rooms[run.rank].tokens += rsp_max(run.end - rsp_max(run.start, d->long_tokens), 0);
        for (int64_t j = RSP_FIRST_ABOVE(documents, d->long_documents.count, packed.end, run.start);
             j < d->long_documents.count && documents[j].packed.start < run.end; j++) {
            rsp_range part = rsp_intersect(documents[j].packed, (rsp_range){run.start, run.end});
            RSP_TRY(RSP_PUSH(
                *runs, (rsp_run){part.start + documents[j].shift, part.end + documents[j].shift, run.rank}));
        }
    }
    return RSP_OK;
}

static void sift_down(room *heap, int64_t count, int64_t at) {
    room moving = heap[at];
    for (int64_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1].tokens > heap[child].tokens;
        if (heap[child].tokens <= moving.tokens) break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

/* Every C library must give the same order, so there are no ties. */
static int compare_documents(const void *left, const void *right) {
    int by_length = rsp_compare_starts(left, right);
    return by_length ? by_length
                     : rsp_compare_starts(&((const short_document *)left)->start,
                                          &((const short_document *)right)->start);
}

/* From the longest down, each into the largest room. One that does not fit there is cut. */
static rsp_status deal_short_documents(dealer *d, rsp_run_list *runs) {

    for (int rank = 0; rank < d->degree; rank++) d->rooms[rank].rank = rank;
    for (int64_t at = d->degree / 2; at >= 0; at--) sift_down(d->rooms, d->degree, at);
    if (d->short_documents.count > 1)
        qsort(d->short_documents.items, (size_t)d->short_documents.count, sizeof(short_document),
              compare_documents);
    for (int64_t i = 0; i < d->short_documents.count; i++) {
        short_document document = d->short_documents.items[i];
        for (int64_t start = document.start, end = start - document.minus_length; start < end;) {
            int64_t tokens =
                end - start <= d->rooms->tokens + d->extra_tokens ? end - start : d->rooms->tokens;
            RSP_TRY(RSP_PUSH(*runs, (rsp_run){start, start + tokens, d->rooms->rank}));
            start += tokens, d->rooms->tokens -= tokens;
            sift_down(d->rooms, d->degree, 0);
        }
    }
    return RSP_OK;
}

/* Sorts the runs, and joins neighbours on one rank. */
static void tidy(rsp_run_list *runs) {
    int64_t kept = 0;
    rsp_sort_by_start(runs->items, runs->count, sizeof *runs->items);
    for (int64_t i = 0; i < runs->count; i++) {
        if (kept > 0 && runs->items[kept - 1].rank == runs->items[i].rank)
            runs->items[kept - 1].end = runs->items[i].end;
        else
            runs->items[kept++] = runs->items[i];
    }
    runs->count = kept;
}

static rsp_status deal(dealer *d, const rsp_weighted_mask *masks, int64_t mask_count, const rsp_nodes *nodes,
                       rsp_run_list *runs) {
    RSP_TRY(RSP_NEW(d->long_masks, mask_count));
    RSP_TRY(RSP_NEW(d->weighted, mask_count));
    RSP_TRY(RSP_NEW(d->rooms, d->degree));
    RSP_TRY(sort_out_documents(d));
    for (int64_t i = 0; i < mask_count; i++) {
        RSP_TRY(pack_blocks(d, masks[i], &d->long_masks[i]));
        d->weighted[i] = (rsp_weighted_mask){&d->long_masks[i], masks[i].layers};
    }
    RSP_TRY(rsp_balance(d->weighted, mask_count, d->pool, nodes, &d->balanced));
    RSP_TRY(place_long_documents(d, runs));
    RSP_TRY(deal_short_documents(d, runs));
    tidy(runs);
    return RSP_OK;
}

rsp_status rsp_balance_whole_documents(const rsp_weighted_mask *masks, int64_t mask_count,
                                       const rsp_nodes *nodes, int64_t extra_tokens, rsp_run_list *runs) {
    dealer d = {.first = masks[0].mask, .degree = nodes->degree, .extra_tokens = extra_tokens};
    rsp_status status = deal(&d, masks, mask_count, nodes, runs);
    for (int64_t i = 0; d.long_masks && i < mask_count; i++) free(d.long_masks[i].blocks.items);
    free(d.long_masks);
    free(d.weighted);
    free(d.long_documents.items);
    free(d.short_documents.items);
    free(d.balanced.items);
    free(d.rooms);
    return status;
}
