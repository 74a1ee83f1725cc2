#include "plan/needs.h"

rsp_status rsp_list_seen(rsp_kv_range held, const rsp_range_list *seen, rsp_kv_range_list *ranges) {
    for (int64_t i = RSP_FIRST_ABOVE(seen->items, seen->count, end, held.keys.start);
         i < seen->count && seen->items[i].start < held.keys.end; i++) {
        rsp_range keys = rsp_intersect(seen->items[i], held.keys);
        RSP_TRY(RSP_PUSH(*ranges, (rsp_kv_range){keys, held.row + keys.start - held.keys.start}));
    }
    return RSP_OK;
}

rsp_status rsp_make_request(const rsp_layout *layout, int64_t owner, const rsp_range_list *seen,
                            rsp_kv_range_list *ranges, rsp_kv_request *request) {
    *request = (rsp_kv_request){{ranges->count, ranges->count}, 0};
    for (int64_t i = layout->first_run[owner], row = 0; i < layout->first_run[owner + 1]; i++) {
        rsp_range run = {layout->by_rank[i].start, layout->by_rank[i].end};
        RSP_TRY(rsp_list_seen((rsp_kv_range){run, row}, seen, ranges));
        row += rsp_length(run);
    }
    while (request->ranges.end < ranges->count)
        request->tokens += rsp_length(ranges->items[request->ranges.end++].keys);
    return RSP_OK;
}

rsp_status rsp_needs_find(const rsp_mask *mask, const rsp_layout *layout, const rsp_ulysses_groups *groups,
                          int rank, rsp_needs *needs) {
    rsp_range_list seen = {0};
    rsp_status status;
    RSP_TRY_OR_DONE(RSP_NEW(needs->incoming, groups->degree));
    RSP_TRY_OR_DONE(RSP_NEW(needs->outgoing, groups->count));
    /* This rank's own group comes last, so that its blocks and keys stay. */
    for (int64_t i = 1; i <= groups->count; i++) {
        int64_t group = (rank / groups->size + i) % groups->count;
        RSP_TRY_OR_DONE(rsp_blocks_of(mask, layout, rsp_members(groups, group), &needs->blocks));
        RSP_TRY_OR_DONE(rsp_keys_seen(&needs->blocks, &seen));
        needs->most_seen = rsp_max(needs->most_seen, rsp_count_keys(&seen));
        RSP_TRY_OR_DONE(rsp_make_request(layout, rank, &seen, &needs->ranges, &needs->outgoing[group]));
    }
    for (int64_t owner = 0; owner < groups->degree; owner++)
        RSP_TRY_OR_DONE(rsp_make_request(layout, owner, &seen, &needs->ranges, &needs->incoming[owner]));
done:
    free(seen.items);
    return status;
}

void rsp_needs_free(rsp_needs *needs) {
    free(needs->blocks.items);
    free(needs->incoming);
    free(needs->outgoing);
    free(needs->ranges.items);
}

rsp_status rsp_request_tokens(const rsp_needs *needs, rsp_kv_request request, rsp_range wanted,
                              rsp_kv_range_list *ranges) {
    for (int64_t i = request.ranges.start, passed = 0; i < request.ranges.end && passed < wanted.end; i++) {
        rsp_kv_range range = needs->ranges.items[i];
        int64_t shift = range.keys.start - passed;
        rsp_range keys = rsp_intersect(range.keys, (rsp_range){wanted.start + shift, wanted.end + shift});
        if (rsp_length(keys) > 0)
            RSP_TRY(RSP_PUSH(*ranges, (rsp_kv_range){keys, range.row + keys.start - range.keys.start}));
        passed += rsp_length(range.keys);
    }
    return RSP_OK;
}

rsp_status rsp_blocks_over(const rsp_needs *needs, rsp_kv_range_list *ranges, rsp_block_list *blocks) {
    if (ranges->count == 0) return RSP_OK;
    int64_t first = blocks->count;
    rsp_sort_by_start(ranges->items, ranges->count, sizeof *ranges->items);
    for (int64_t i = 0; i < needs->blocks.count; i++) {
        const rsp_block *block = &needs->blocks.items[i];
        for (int64_t j = RSP_FIRST_ABOVE(ranges->items, ranges->count, keys.end, block->slice.k0);
             j < ranges->count && ranges->items[j].keys.start < block->slice.k1; j++) {
            rsp_block part;
            if (!rsp_block_clip(block, RSP_ALL_ROWS, ranges->items[j].keys, &part) ||
                rsp_block_pairs(&part) == 0)
                continue;
            part.k_row += ranges->items[j].row - ranges->items[j].keys.start;
            RSP_TRY(RSP_PUSH(*blocks, part));
        }
    }
    if (blocks->count > first) rsp_blocks_sort(blocks->items + first, blocks->count - first);
    return RSP_OK;
}
