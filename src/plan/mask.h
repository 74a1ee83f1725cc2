/* Inside a mask: disjoint blocks, whatever it was made from. */
#ifndef RSP_PLAN_MASK_H
#define RSP_PLAN_MASK_H

#include "base/memory.h"
#include "base/sorted.h"
#include "core/block.h"
#include <ringspan/limits.h>

typedef RSP_LIST(rsp_block) rsp_block_list;
typedef RSP_LIST(rsp_range) rsp_range_list;

typedef struct rsp_document {
    rsp_range tokens;
    int64_t position; /* of its first token */
    int64_t parent;   /* the document that it continues, or -1 */
} rsp_document;

struct rsp_mask {
    _Atomic int64_t owners; /* plans point into `words` */
    int64_t tokens, pairs;
    int64_t slice_keys;    /* the sum of the blocks' widths */
    rsp_block_list blocks; /* sorted */
    RSP_LIST(rsp_document) documents;
    RSP_LIST(uint64_t) words; /* of the blocks that have bits */
    uint64_t lengths_hash, hash;
    /* Only in the mask of a batch, whose blocks point into its rows' words. See plan/batch.h. */
    RSP_LIST(rsp_mask *) rows;
    int64_t row_pitch;
};

/* Making a mask: start, add slices and documents, and end with the status so far. A failure destroys it. */
rsp_status rsp_mask_start(rsp_mask **mask);
rsp_status rsp_mask_add(rsp_mask *mask, rsp_slice slice);
rsp_status rsp_mask_end(rsp_mask **mask, rsp_status status);

/* A predicate in bulk, on queries of one aligned tile of 64. `words` has a word for each of `keys`, with bit
 * q % 64 set if query q sees it. The filter clears the bits of the pairs that go. The result also gets all of
 * `beside`, which is NULL, or plain slices that share no pair with `base`. */
typedef rsp_status rsp_tile_filter(void *context, rsp_range queries, rsp_range keys, uint64_t *words);
rsp_status rsp_mask_filter_tiles(const rsp_mask *base, const rsp_mask *beside, rsp_tile_filter *keep,
                                 void *context, rsp_mask **mask);

rsp_mask *rsp_mask_share(const rsp_mask *mask);

/* The part of `block` that lies in `slice`, where rows are indices. */
bool rsp_block_within(const rsp_block *block, rsp_slice slice, rsp_block *part);

/* Fails, naming a pair, if two blocks of a sorted list share one. */
rsp_status rsp_check_disjoint(const rsp_block *blocks, int64_t count);

#endif
