/* Work lists: what they cost, and that their verifier can fail. The sweep verifies drawn plans' lists. */
#include "support/solve.h"
#include "support/unit.h"
#include "support/verify.h"

static const rsp_tile_shape FORWARD[RSP_SIDES] = {{128, 128}}, EXACT[RSP_SIDES] = {{128, 96}},
                            BACKWARD[RSP_SIDES] = {{0}, {128, 64}};

typedef struct listed {
    rsp_plan *plan;
    const rsp_pass *pass;
    rsp_work_lists lists;
} listed;

/* Of the last rank. */
static listed list(problem p, const rsp_tile_shape *shapes) {
    rsp_plan *plans[8];
    assert_ok(problem_plans(&p, plans));
    for (int rank = 0; rank + 1 < p.degree; rank++) rsp_plan_destroy(plans[rank]);
    listed made = {.plan = plans[p.degree - 1]};
    made.pass = shapes == BACKWARD ? &made.plan->backward : &made.plan->forward;
    assert_ok(rsp_work_lists_create(made.pass, shapes, &made.lists));
    assert_ok(rsp_verify_work_lists(made.pass, &made.lists));
    return made;
}

static void drop(listed *l) { rsp_work_lists_free(&l->lists), rsp_plan_destroy(l->plan); }

TEST(a_causal_document_has_two_strips_an_item_and_one_bitmap) {
    listed l = list(PROBLEM(1, 1 << 17), FORWARD);
    assert_int_equal(l.lists.items.count, 1024);
    assert_int_equal(l.lists.strips.count, 2 * 1024 - 1);
    assert_int_equal(l.lists.bitmaps.count, 128);
    assert_int_equal(l.lists.launches.items->tiles, 1024 * 1025 / 2);
    drop(&l);
}

TEST(short_documents_share_a_tile_and_long_ones_start_their_own) {
    listed l = list(PROBLEM(1, 30, 1, 50, 40, 256, 20, 20), FORWARD);
    assert_int_equal(l.lists.launches.items->tiles, 1 + 3 + 1);
    drop(&l);
}

TEST(a_stage_is_one_launch_whatever_its_mask) {
    problem p = PROBLEM(4, 900, 1, 333, 700);
    p.mask.causal = false, p.mask.window_left = 500, p.mask.sink_tokens = 3;
    listed l = list(p, FORWARD);
    assert_int_equal(l.lists.launches.count, 4);
    for (int i = 0; i < 4; i++) assert_int_equal(l.lists.launches.items[i].overlaps_transfers, i < 3);
    drop(&l);
    p = PROBLEM(1, 30000), p.plan.exact = true;
    l = list(p, EXACT);
    assert_int_equal(l.lists.launches.count, 1);
    assert_true(rsp_length(l.lists.launches.items->steps) > 1);
    drop(&l);
}

TEST(the_verifier_finds_wrong_work_lists) {
    const char *const phrases[] = {"not its stage's",  "not its stage's", "not its stage's",
                                   "outside its item", "share row",       "wrong index",
                                   "its visits",       "transfers beside"};
    for (int fault = 0; fault < RSP_COUNT(phrases); fault++) {
        listed l = list(PROBLEM(2, 1000), fault < 4 ? BACKWARD : FORWARD);
        rsp_work_lists *w = &l.lists;
        switch (fault) {
        case 0: w->bitmaps.items[0].words[0] ^= 3; break;
        case 1: w->strips.items[0].column++; break;
        case 2: w->strips.items[0].offset = 5; break;
        case 3: w->items.items[0].rows--; break;
        case 4: w->items.items[1] = w->items.items[0]; break;
        case 5: w->indices.items[7]++; break;
        case 6: w->visits.items[0].last = 0; break;
        default: w->launches.items[0].overlaps_transfers = false;
        }
        assert_error(rsp_verify_work_lists(l.pass, w), RSP_INVALID, phrases[fault]);
        drop(&l);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_causal_document_has_two_strips_an_item_and_one_bitmap),
        cmocka_unit_test(short_documents_share_a_tile_and_long_ones_start_their_own),
        cmocka_unit_test(a_stage_is_one_launch_whatever_its_mask),
        cmocka_unit_test(the_verifier_finds_wrong_work_lists),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
