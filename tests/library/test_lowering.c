/* Blocks lowered for GPU kernels. The sweep verifies them on random problems; here are the counts of calls.
 */
#include "plan/lower.h"
#include "plan/steps.h"
#include "support/solve.h"
#include "support/unit.h"
#include "support/verify.h"

typedef struct counts {
    int64_t tiles, windows;
} counts;

/* The most that a forward stage of any rank has. */
static counts most_in_a_stage(const problem *p, rsp_tiling tiling) {
    rsp_plan *plans[8];
    counts most = {0, 0};
    assert_ok(problem_plans(p, plans));
    for (int rank = 0; rank < p->degree; rank++) {
        const rsp_pass *pass = &plans[rank]->forward;
        for (const rsp_step *step = pass->steps.items; step < pass->steps.items + pass->steps.count; step++) {
            if (step->kind != RSP_ATTEND) continue;
            rsp_tile_list tiles = {0};
            assert_ok(rsp_lower_to_tiles(pass->blocks.items + step->items.start, rsp_length(step->items),
                                         tiling, &tiles));
            int64_t windows = 1;
            for (int64_t i = 1; i < tiles.count; i++)
                windows +=
                    memcmp(&tiles.items[i].window, &tiles.items[i - 1].window, sizeof(rsp_window)) != 0;
            most = (counts){rsp_max(most.tiles, tiles.count), rsp_max(most.windows, windows)};
            free(tiles.items);
        }
        rsp_plan_destroy(plans[rank]);
    }
    return most;
}

TEST(a_zigzag_ring_has_one_tile_a_stage) {
    for (int i = 0; i < 2 * RSP_TILINGS; i++) {
        problem p = PROBLEM(5, 1003);
        p.layout = RSP_LAYOUT_ZIGZAG, p.plan.strategy = RSP_STRATEGY_RING, p.mask.causal = i % 2;
        assert_int_equal(most_in_a_stage(&p, i / 2).tiles, 1);
    }
}

TEST(packed_documents_are_one_ragged_call_a_stage) {
    for (int64_t window = -1; window < 20; window += 20) {
        problem p = PROBLEM(3, 100, 1, 7, 301, 2, 55, 90);
        p.layout = window < 0 ? RSP_LAYOUT_ZIGZAG_DOCUMENTS : RSP_LAYOUT_CONTIGUOUS;
        p.plan.strategy = RSP_STRATEGY_RING, p.mask.window_left = window;
        counts most = most_in_a_stage(&p, RSP_RAGGED_TILES);
        assert_true(most.tiles > 2);
        assert_int_equal(most.windows, 1);
    }
}

TEST(a_band_needs_four_windows_wherever_it_is_cut) {
    problem p = PROBLEM(5, 100, 1, 7, 301, 2, 55, 90, 33, 48);
    p.mask.causal = false, p.mask.window_left = 21, p.mask.window_right = 9;
    p.layout = RSP_LAYOUT_ZIGZAG_DOCUMENTS;
    assert_true(most_in_a_stage(&p, RSP_RAGGED_TILES).windows > 4);
    assert_true(most_in_a_stage(&p, RSP_TILES_OF_FEW_WINDOWS).windows <= 4);
}

/* 200 queries by 150 keys, causal from the top left. */
static const rsp_block TALL = {.slice = {1000, 1200, 1000, 1150, -199, 0, 0}, .rows_end = 200};

TEST(the_verifier_finds_wrong_tiles) {
    const char *const phrases[] = {"kernels refuse", "the tiles have", "the tiles have", "overlap"};
    for (int fault = 0; fault < RSP_COUNT(phrases); fault++) {
        rsp_tile_list tiles = {0};
        assert_ok(rsp_lower_to_tiles(&TALL, 1, RSP_RAGGED_TILES, &tiles));
        assert_ok(rsp_verify_tiles(&TALL, 1, RSP_RAGGED_TILES, &tiles));
        assert_int_equal(tiles.count, 2);
        rsp_tile *full = &tiles.items[0], *causal = &tiles.items[1];
        switch (fault) {
        case 0: causal->queries.end++; break;
        case 1: causal->window.right++; break;
        case 2: full->keys.start++, full->keys.end++; break;
        default: full->queries.start--;
        }
        assert_error(rsp_verify_tiles(&TALL, 1, RSP_RAGGED_TILES, &tiles), RSP_INVALID, phrases[fault]);
        free(tiles.items);
    }
}

TEST(the_verifier_finds_a_wrong_grid) {
    const char *const phrases[] = {"lacks a pair", "the grid has", "or an index"};
    for (int fault = 0; fault < RSP_COUNT(phrases); fault++) {
        rsp_grid grid = {0};
        assert_ok(rsp_lower_to_grid(&TALL, 1, 200, 150, &grid));
        assert_ok(rsp_verify_grid(&TALL, 1, &grid));
        switch (fault) {
        case 0: grid.bitmaps.items[(int64_t)grid.cells[0] * RSP_CELL_WORDS] ^= 1; break;
        case 1: grid.cells[1] = RSP_FULL_CELL; break;
        default: grid.key_indices[140]--;
        }
        assert_error(rsp_verify_grid(&TALL, 1, &grid), RSP_INVALID, phrases[fault]);
        rsp_grid_free(&grid);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_zigzag_ring_has_one_tile_a_stage),
        cmocka_unit_test(packed_documents_are_one_ragged_call_a_stage),
        cmocka_unit_test(a_band_needs_four_windows_wherever_it_is_cut),
        cmocka_unit_test(the_verifier_finds_wrong_tiles),
        cmocka_unit_test(the_verifier_finds_a_wrong_grid),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
