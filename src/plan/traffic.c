#include "plan/traffic.h"

rsp_status rsp_traffic_init(rsp_traffic *traffic, const rsp_mask *mask, const rsp_layout *layout) {
    *traffic = (rsp_traffic){.mask = mask, .layout = layout};
    RSP_TRY(RSP_NEW(traffic->loads, layout->degree));
    RSP_TRY(RSP_NEW(traffic->keys_by_rank, layout->degree));
    return RSP_NEW(traffic->owners, layout->degree);
}

void rsp_traffic_free(rsp_traffic *traffic) {
    free(traffic->blocks.items);
    free(traffic->keys.items);
    free(traffic->loads);
    free(traffic->keys_by_rank);
    free(traffic->owners);
}

/* Adds, to each owner's load, the pairs that `block` has in `keys`; or without a block, the keys themselves.
 */
static void charge_owners(rsp_traffic *t, rsp_range keys, const rsp_block *block) {
    const rsp_run *runs = t->layout->by_start, *end = runs + t->layout->run_count;
    rsp_range seen_by_all = {0, 0};
    if (block)
        seen_by_all =
            (rsp_range){block->slice.q1 - 1 + block->slice.lo, block->slice.q0 + block->slice.hi + 1};
    for (const rsp_run *run = runs + RSP_FIRST_ABOVE(runs, end - runs, end, keys.start);
         run < end && run->start < keys.end; run++) {
        rsp_range held = rsp_intersect(keys, (rsp_range){run->start, run->end});
        int64_t owner = t->owner_size == 1 ? run->rank : run->rank / t->owner_size;
        rsp_load *load = &t->loads[owner];
        rsp_block part;
        if (!block) {
            if (load->keys == 0) t->owners[t->owner_count++] = owner;
            load->keys += rsp_length(held), t->keys_by_rank[run->rank] += rsp_length(held);
            load->most_of_a_rank = rsp_max(load->most_of_a_rank, t->keys_by_rank[run->rank]);
        } else if (held.start >= seen_by_all.start && held.end <= seen_by_all.end) {
            load->pairs += rsp_length(held) * rsp_length(rsp_query_rows(block));
        } else if (rsp_block_clip(block, RSP_ALL_ROWS, held, &part)) {
            load->pairs += rsp_block_work(&part);
        }
    }
}

rsp_status rsp_traffic_count_keys(rsp_traffic *traffic, int64_t owner_size) {
    for (int64_t i = 0; i < traffic->owner_count; i++) {
        int64_t first = traffic->owners[i] * traffic->owner_size,
                end = rsp_min(first + traffic->owner_size, traffic->layout->degree);
        traffic->loads[traffic->owners[i]] = (rsp_load){0};
        for (int64_t rank = first; rank < end; rank++) traffic->keys_by_rank[rank] = 0;
    }
    traffic->owner_count = 0, traffic->owner_size = (int)owner_size;
    RSP_TRY(rsp_keys_seen(&traffic->blocks, &traffic->keys));
    for (int64_t i = 0; i < traffic->keys.count; i++) charge_owners(traffic, traffic->keys.items[i], NULL);
    return RSP_OK;
}

void rsp_traffic_count_pairs(rsp_traffic *traffic) {
    for (int64_t i = 0; i < traffic->blocks.count; i++)
        charge_owners(traffic, rsp_key_rows(&traffic->blocks.items[i]), &traffic->blocks.items[i]);
}
