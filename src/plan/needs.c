#include "plan/needs.h"

static rsp_status make_parcel(const rsp_layout *layout, int64_t owner, const rsp_range_list *seen,
                              rsp_piece_list *pieces, rsp_parcel *parcel) {
    parcel->pieces.start = pieces->count;
    for (int64_t i = layout->first_run[owner], row = 0; i < layout->first_run[owner + 1]; i++) {
        rsp_range run = {layout->by_rank[i].start, layout->by_rank[i].end};
        for (int64_t j = RSP_FIRST_ABOVE(seen->items, seen->count, end, run.start);
             j < seen->count && seen->items[j].start < run.end; j++) {
            rsp_range keys = rsp_intersect(seen->items[j], run);
            RSP_TRY(RSP_PUSH(*pieces, (rsp_piece){keys, row + keys.start - run.start}));
            parcel->tokens += rsp_length(keys);
        }
        row += rsp_length(run);
    }
    parcel->pieces.end = pieces->count;
    return RSP_OK;
}

rsp_status rsp_needs_find(const rsp_mask *mask, const rsp_layout *layout, const rsp_teams *teams, int rank,
                          rsp_needs *needs) {
    rsp_range_list seen = {0};
    rsp_status status;
    RSP_TRY_OR_DONE(RSP_NEW(needs->reads, teams->degree));
    RSP_TRY_OR_DONE(RSP_NEW(needs->gives, teams->count));
    /* This rank's own team comes last, so that its blocks and keys stay. */
    for (int64_t i = 1; i <= teams->count; i++) {
        int64_t team = (rank / teams->size + i) % teams->count;
        RSP_TRY_OR_DONE(rsp_blocks_of(mask, layout, rsp_members(teams, team), &needs->blocks));
        RSP_TRY_OR_DONE(rsp_keys_seen(&needs->blocks, &seen));
        RSP_TRY_OR_DONE(make_parcel(layout, rank, &seen, &needs->pieces, &needs->gives[team]));
    }
    for (int64_t owner = 0; owner < teams->degree; owner++)
        RSP_TRY_OR_DONE(make_parcel(layout, owner, &seen, &needs->pieces, &needs->reads[owner]));
done:
    free(seen.items);
    return status;
}

void rsp_needs_free(rsp_needs *needs) {
    free(needs->blocks.items);
    free(needs->reads);
    free(needs->gives);
    free(needs->pieces.items);
}

rsp_status rsp_parcel_part(const rsp_needs *needs, rsp_parcel parcel, int64_t parts, int64_t part,
                           rsp_piece_list *pieces) {
    rsp_range wanted = {rsp_cut(parcel.tokens, parts, part), rsp_cut(parcel.tokens, parts, part + 1)};
    for (int64_t i = parcel.pieces.start, passed = 0; i < parcel.pieces.end && passed < wanted.end; i++) {
        rsp_piece piece = needs->pieces.items[i];
        int64_t shift = piece.keys.start - passed;
        rsp_range keys = rsp_intersect(piece.keys, (rsp_range){wanted.start + shift, wanted.end + shift});
        if (rsp_length(keys) > 0)
            RSP_TRY(RSP_PUSH(*pieces, (rsp_piece){keys, piece.row + keys.start - piece.keys.start}));
        passed += rsp_length(piece.keys);
    }
    return RSP_OK;
}

rsp_status rsp_blocks_over(const rsp_needs *needs, rsp_piece_list *pieces, rsp_block_list *blocks) {
    if (pieces->count == 0) return RSP_OK;
    int64_t first = blocks->count;
    rsp_sort_by_start(pieces->items, pieces->count, sizeof *pieces->items);
    for (int64_t i = 0; i < needs->blocks.count; i++) {
        const rsp_block *block = &needs->blocks.items[i];
        for (int64_t j = RSP_FIRST_ABOVE(pieces->items, pieces->count, keys.end, block->slice.k0);
             j < pieces->count && pieces->items[j].keys.start < block->slice.k1; j++) {
            rsp_block part;
            if (!rsp_block_clip(block, RSP_ALL_ROWS, pieces->items[j].keys, &part) ||
                rsp_block_pairs(&part) == 0)
                continue;
            part.k_row += pieces->items[j].row - pieces->items[j].keys.start;
            RSP_TRY(RSP_PUSH(*blocks, part));
        }
    }
    if (blocks->count > first) rsp_blocks_sort(blocks->items + first, blocks->count - first);
    return RSP_OK;
}
