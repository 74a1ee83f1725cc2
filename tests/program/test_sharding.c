/* What a rank gets of a row: targets and positions made on the whole of it. */
#include "device/devices.h"
#include "engine/micro_batches.h"
#include "engine/sharder.h"
#include "support/unit.h"

enum { NONE = -1 };

/* A row of the ids 10 to 17, cut into two documents at `cut`, on two ranks. */
static void expect_shard(int64_t cut, rsp_layout_kind layout, int rank, const int64_t targets[4],
                         const int64_t positions[4]) {
    const int32_t ids[] = {10, 11, 12, 13, 14, 15, 16, 17};
    const model_config config = {.layers = 1, .heads = 1, .kv_heads = 1, .head_dim = 2};
    corpus *data;
    dataset all = {.packing = {.seq_len = 8, .rows_per_step = 1, .in_order = true}};
    packer rows;
    row_content content = {0};
    sharder s;
    shard made;
    assert_ok(corpus_of_ids(ids, (int64_t[]){cut, 8 - cut}, 2, &data));
    assert_ok(dataset_add(&all, data, 1));
    assert_ok(packer_init(&rows, &all));
    assert_ok(packer_next_step(&rows));
    assert_ok(row_content_fetch(&content, rows.rows.items, false));
    assert_ok(sharder_init(&s, rank, 2, &config, (splitting){layout, RSP_PLAN_DEFAULTS, RSP_F32}, 8));
    assert_ok(sharder_cut(&s, rows.rows.items, &content, &made));
    int64_t got[4] = {NONE, NONE, NONE, NONE};
    const rsp_terms_summary *terms = rsp_terms_summarize(made.terms);
    for (int64_t i = 0; i < terms->count; i++) got[terms->row_of[i]] = made.targets[i];
    assert_int_equal(made.tokens, 4);
    assert_memory_equal(got, targets, sizeof got);
    assert_memory_equal(made.positions, positions, sizeof got);
    sharder_free(&s), row_content_free(&content), packer_free(&rows), dataset_free(&all);
}

TEST(targets_are_shifted_before_sharding) {
    expect_shard(8, RSP_LAYOUT_ZIGZAG, 0, (int64_t[]){11, 12, 17, NONE}, (int64_t[]){0, 1, 6, 7});
    expect_shard(8, RSP_LAYOUT_ZIGZAG, 1, (int64_t[]){13, 14, 15, 16}, (int64_t[]){2, 3, 4, 5});
    expect_shard(3, RSP_LAYOUT_ZIGZAG, 1, (int64_t[]){NONE, 14, 15, 16}, (int64_t[]){2, 0, 1, 2});
}

TEST(positions_are_not_rebuilt_from_a_shard) {
    expect_shard(4, RSP_LAYOUT_ZIGZAG_DOCUMENTS, 0, (int64_t[]){11, NONE, 15, NONE}, (int64_t[]){0, 3, 0, 3});
}

/* Each row is documents of one length. Writes the tokens that each replica gets in each micro-batch. */
static int64_t assign(const int64_t shapes[][2], int64_t count, int64_t tokens[][2]) {
    const model_config config = {.layers = 1, .hidden = 2, .heads = 1, .kv_heads = 1, .head_dim = 2};
    sample samples[8][16];
    row rows[8];
    for (int64_t i = 0; i < count; i++) {
        for (int64_t j = 0; j < shapes[i][0]; j++) samples[i][j] = (sample){.tokens = {0, shapes[i][1]}};
        rows[i] = (row){samples[i], shapes[i][0], shapes[i][0] * shapes[i][1], 0};
    }
    micro_batches r = {0};
    assert_ok(micro_batches_assign(&r, &config, rows, count, 2, 1000));
    for (int64_t i = 0; i < 2 * r.count; i++) {
        row joined;
        assert_ok(micro_batches_join(&r, i / 2, i % 2, &joined));
        tokens[i / 2][i % 2] = joined.tokens;
    }
    micro_batches_free(&r);
    return r.count;
}

TEST(rows_go_to_replicas_by_work) {
    int64_t tokens[8][2];
    /* Long documents meet in one micro-batch, though the rows of short ones have more tokens. */
    assert_int_equal(assign((const int64_t[][2]){{1, 900}, {10, 100}, {10, 99}, {1, 901}}, 4, tokens), 2);
    assert_memory_equal(tokens, ((int64_t[]){901, 900, 1000, 990}), 4 * sizeof(int64_t));
    /* Three light rows take less than one heavy one, and a fourth does not fit beside them. */
    assert_int_equal(
        assign((const int64_t[][2]){{3, 100}, {3, 101}, {1, 999}, {3, 102}, {3, 103}}, 5, tokens), 2);
    assert_memory_equal(tokens, ((int64_t[]){999, 309 + 300 + 303, 306, 0}), 4 * sizeof(int64_t));
}

TEST(rope_angles_are_right_at_long_positions) {
    rsp_group *alone;
    device *cpu;
    assert_ok(rsp_group_alone(&alone));
    assert_ok(cpu_open(&(device_settings){.threads = 1}, alone, alone, &cpu));
    float angles[3][2];
    cpu->fill_angles(cpu, matrix_of(angles, RSP_F32, 3, 2), &(rope_frequencies){1, {1}, 1},
                     (int64_t[]){256, 257, 131071});
    const double cosines[] = {-0.03979, 0.81931, -0.81798};
    for (int i = 0; i < 3; i++) assert_near(angles[i][0], cosines[i], 1e-5);
    cpu->close(cpu), rsp_group_destroy(alone);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(targets_are_shifted_before_sharding),
        cmocka_unit_test(positions_are_not_rebuilt_from_a_shard),
        cmocka_unit_test(rows_go_to_replicas_by_work),
        cmocka_unit_test(rope_angles_are_right_at_long_positions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
