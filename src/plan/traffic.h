/* Exact counts of who computes which pairs and who fetches which keys, for the cost model. */
#ifndef RSP_PLAN_TRAFFIC_H
#define RSP_PLAN_TRAFFIC_H

#include "plan/ulysses.h"

/* The work and the traffic of some readers on the keys of some owners. */
typedef struct rsp_load {
    int64_t pairs, keys, most_of_a_rank;
} rsp_load;

/* The loads of one set of readers at a time, by owner. Ranks count as one owner in runs of `owner_size`. */
typedef struct rsp_traffic {
    const rsp_mask *mask;
    const rsp_layout *layout;
    rsp_block_list blocks; /* the readers', which the caller sets */
    rsp_range_list keys;
    int owner_size;
    rsp_load *loads;
    int64_t *keys_by_rank;
    int64_t *owners, owner_count; /* those whose load is not zero */
} rsp_traffic;

/* `traffic` is to be freed after a failure too. */
rsp_status rsp_traffic_init(rsp_traffic *traffic, const rsp_mask *mask, const rsp_layout *layout);
void rsp_traffic_free(rsp_traffic *traffic);

/* Replaces the loads by the keys that the blocks see, without their pairs. */
rsp_status rsp_traffic_count_keys(rsp_traffic *traffic, int64_t owner_size);
void rsp_traffic_count_pairs(rsp_traffic *traffic);

#endif
