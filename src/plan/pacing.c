#include "plan/pacing.h"

static int64_t pairs_of(const rsp_block_list *blocks, int64_t first) {
    int64_t pairs = 0;
    for (int64_t i = first; i < blocks->count; i++) pairs += rsp_block_pairs(&blocks->items[i]);
    return pairs;
}

static rsp_status list_pieces(rsp_planner *p, int64_t first, int64_t end) {
    rsp_kv_request own = p->needs.incoming[p->rank];
    p->own.count = 0;
    return rsp_request_tokens(
        &p->needs, own,
        (rsp_range){rsp_cut(own.tokens, RSP_OWN_PIECES, first), rsp_cut(own.tokens, RSP_OWN_PIECES, end)},
        &p->own);
}

static rsp_status weigh_pieces(rsp_pacer *pacer, rsp_block_list *blocks) {
    rsp_planner *p = pacer->planner;
    for (int64_t piece = 0; piece < RSP_OWN_PIECES; piece++, blocks->count = 0) {
        RSP_TRY(list_pieces(p, piece, piece + 1));
        RSP_TRY(rsp_blocks_over(&p->needs, &p->own, blocks));
        pacer->pairs_before[piece + 1] = pacer->pairs_before[piece] + pairs_of(blocks, 0);
    }
    return RSP_OK;
}

rsp_status rsp_pacer_init(rsp_pacer *pacer, rsp_planner *planner) {
    *pacer = (rsp_pacer){planner, .all_pairs = pairs_of(&planner->needs.blocks, 0)};
    rsp_block_list blocks = {0};
    rsp_status status = weigh_pieces(pacer, &blocks);
    free(blocks.items);
    return status;
}

rsp_status rsp_pacer_catch_up(rsp_pacer *pacer, int64_t pairs, int64_t kept) {
    rsp_planner *p = pacer->planner;
    pacer->done_pairs += pairs_of(&p->pass->blocks, pacer->counted_blocks);
    pacer->counted_blocks = p->pass->blocks.count;
    int64_t first = pacer->next_piece;
    int64_t most =
        rsp_min(pacer->pairs_before[first] + pairs - pacer->done_pairs, rsp_own_pairs(pacer) - kept);
    while (pacer->next_piece < RSP_OWN_PIECES && pacer->pairs_before[pacer->next_piece + 1] <= most)
        pacer->next_piece++;
    RSP_TRY(list_pieces(p, first, pacer->next_piece));
    return rsp_add_attend_own(p, &p->own);
}
