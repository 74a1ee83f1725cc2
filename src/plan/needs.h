/* Which keys a rank fetches from each owner, and which it sends to each Ulysses group. Sender and receiver
 * derive the same list from the mask, so no list is ever sent. */
#ifndef RSP_PLAN_NEEDS_H
#define RSP_PLAN_NEEDS_H

#include "plan/ulysses.h"

/* Consecutive keys, and the row of the first: in the owner's shard, or in a buffer. */
typedef struct rsp_kv_range {
    rsp_range keys;
    int64_t row;
} rsp_kv_range;
typedef RSP_LIST(rsp_kv_range) rsp_kv_range_list;

/* The keys that one group needs from one owner: a stretch of the needs' `ranges`, in the owner's row order.
 */
typedef struct rsp_kv_request {
    rsp_range ranges;
    int64_t tokens;
} rsp_kv_request;

typedef struct rsp_needs {
    rsp_block_list blocks;    /* the group's, from rsp_blocks_of */
    rsp_kv_request *incoming; /* by owner, this rank included */
    rsp_kv_request *outgoing; /* by the receiving group */
    rsp_kv_range_list ranges;
    int64_t most_seen; /* the keys of the group that sees most */
} rsp_needs;

/* `needs` starts zeroed, and is to be freed after a failure too. */
rsp_status rsp_needs_find(const rsp_mask *mask, const rsp_layout *layout, const rsp_ulysses_groups *groups,
                          int rank, rsp_needs *needs);
void rsp_needs_free(rsp_needs *needs);

/* Appends the parts of `held` that are among the sorted keys `seen`. */
rsp_status rsp_list_seen(rsp_kv_range held, const rsp_range_list *seen, rsp_kv_range_list *ranges);

/* The same for all of an owner's keys. */
rsp_status rsp_make_request(const rsp_layout *layout, int64_t owner, const rsp_range_list *seen,
                            rsp_kv_range_list *ranges, rsp_kv_request *request);

/* Appends the ranges of a stretch of a request's tokens. */
rsp_status rsp_request_tokens(const rsp_needs *needs, rsp_kv_request request, rsp_range wanted,
                              rsp_kv_range_list *ranges);

/* Cuts a request into `parts` chunks of equal tokens, and appends the ranges of chunk `part`. */
static inline rsp_status rsp_request_chunk(const rsp_needs *needs, rsp_kv_request request, int64_t parts,
                                           int64_t part, rsp_kv_range_list *ranges) {
    rsp_range wanted = {0, request.tokens};
    if (parts > 1)
        wanted = (rsp_range){rsp_cut(request.tokens, parts, part), rsp_cut(request.tokens, parts, part + 1)};
    return rsp_request_tokens(needs, request, wanted, ranges);
}

/* Appends the group's blocks over these ranges, ready for a kernel. Reorders the ranges. */
rsp_status rsp_blocks_over(const rsp_needs *needs, rsp_kv_range_list *ranges, rsp_block_list *blocks);

#endif
