/* What a rank gets of a row: targets and positions made on the whole of it. */
#include "support/solve.h"
#include "support/unit.h"
#include "train/attention_memory.h"
#include "train/sharding.h"

enum { NONE = -1 };

/* A row of the ids 10 to 17, cut into two documents at `cut`, on two ranks. */
static void expect_shard(int64_t cut, rsp_layout_kind layout, int rank, const int64_t targets[4],
                         const int64_t positions[4]) {
    int32_t ids[] = {10, 11, 12, 13, 14, 15, 16, 17};
    dataset data = {.ids = {ids, 8, 8}, .labels = {ids, 8, 8}};
    data.documents.items = (document[]){{cut, 0, .eldest = 0}, {8 - cut, cut, .eldest = 1}};
    data.documents.count = 2;
    row_source rows;
    assert_ok(rows_init(&rows, &data, (packing){.seq_len = 8, .in_order = true}));
    sharder s;
    shard made;
    assert_ok(sharder_init(&s, rank, 2, (rsp_shape){1, 1, 2, 2, RSP_F32},
                           (splitting){layout, RSP_PLAN_DEFAULTS}, 8));
    assert_ok(sharder_cut(&s, &data, ids, rows.rows, &made));
    int64_t got[4] = {NONE, NONE, NONE, NONE};
    for (int64_t i = 0; i < made.predictions.count; i++)
        got[made.predictions.rows[i]] = made.predictions.targets[i];
    assert_int_equal(made.tokens, 4);
    assert_memory_equal(got, targets, sizeof got);
    assert_memory_equal(made.positions, positions, sizeof got);
    sharder_free(&s), rows_free(&rows);
}

TEST(targets_are_shifted_before_sharding) {
    expect_shard(8, RSP_LAYOUT_ZIGZAG, 0, (int64_t[]){11, 12, 17, NONE}, (int64_t[]){0, 1, 6, 7});
    expect_shard(8, RSP_LAYOUT_ZIGZAG, 1, (int64_t[]){13, 14, 15, 16}, (int64_t[]){2, 3, 4, 5});
    expect_shard(3, RSP_LAYOUT_ZIGZAG, 1, (int64_t[]){NONE, 14, 15, 16}, (int64_t[]){2, 0, 1, 2});
}

TEST(positions_are_not_rebuilt_from_a_shard) {
    expect_shard(4, RSP_LAYOUT_ZIGZAG_DOCUMENTS, 0, (int64_t[]){11, NONE, 15, NONE}, (int64_t[]){0, 3, 0, 3});
}

TEST(no_plan_needs_more_than_is_set_aside) {
    for (uint64_t seed = 0, random = 1; seed < (full_sweep() ? 20000 : 2000); seed++) {
        problem p = problem_draw(seed);
        int64_t tokens = 0;
        for (int64_t i = 0; i < p.documents; i++)
            tokens += p.lengths[i] *= p.has_slices || p.predicate ? 1 : between(&random, 1, 40);
        tokens = most_shard_tokens(tokens, p.degree);
        p.shape.type = RSP_F32, p.shape.value_dim = p.shape.dim, p.layout %= RSP_LAYOUT_CUSTOM;
        p.plan.exact = seed % 3 == 0, p.has_parents &= !p.plan.exact;
        p.plan.key_budget = default_key_budget(p.shape, p.degree, tokens, p.plan.exact) *
                            between(&random, 1 + p.plan.exact, 9) / 2;
        rsp_plan *plans[9];
        assert_ok(problem_plans(&p, plans));
        for (int rank = 0; rank < p.degree; rank++) {
            const rsp_plan_summary *s = rsp_plan_summarize(plans[rank]);
            assert_true(s->tokens <= tokens);
            assert_in_range(rsp_max(s->forward.buffer_bytes, s->backward.buffer_bytes), 0,
                            most_attention_bytes(p.shape, p.degree, tokens, &p.plan));
            rsp_plan_destroy(plans[rank]);
        }
    }
}

TEST(rope_angles_are_right_at_long_positions) {
    rsp_pool *pool;
    assert_ok(rsp_pool_create(1, &pool));
    float angles[3][2];
    rope_fill_table(pool, &(rope_frequencies){1, {1}, 1}, (int64_t[]){256, 257, 131071}, 3, angles[0]);
    const double cosines[] = {-0.03979, 0.81931, -0.81798};
    for (int i = 0; i < 3; i++) assert_near(angles[i][0], cosines[i], 1e-5);
    rsp_pool_destroy(pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(targets_are_shifted_before_sharding),
        cmocka_unit_test(positions_are_not_rebuilt_from_a_shard),
        cmocka_unit_test(no_plan_needs_more_than_is_set_aside),
        cmocka_unit_test(rope_angles_are_right_at_long_positions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
