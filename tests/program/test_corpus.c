/* Spools and corpora, where the program's output does not show them. */
#include <math.h>
#include <unistd.h>

#include "data/interner.h"
#include "data/megatron.h"
#include "os/file.h"
#include "support/folder.h"

static const char RECORDS[] =
    "{\"input_ids\": [1, 2, 3]}\n"
    "{\"input_ids\": [4, 5], \"labels\": [-100, 5]}\n"
    "{\"prompt_ids\": [6, 7], \"response_ids\": [8, 9], \"loss_mask\": [0, 1], \"old_logprobs\": [null, "
    "-0.5],"
    " \"ref_logprobs\": [0, -1.5], \"reward\": 1, \"group\": \"a\"}\n"
    "{\"prompt_ids\": [6], \"response_ids\": [7], \"advantage\": 2}\n"
    "{\"prompt_ids\": [6, 7], \"response_ids\": [], \"ref_logprobs\": [], \"reward\": 3, \"group\": \"a\"}\n";

static corpus *open_path(const char *path, unsigned replacing) {
    corpus *data;
    assert_ok(corpus_open(&path, 1, (read_options){.vocabulary = 50000, .replacing = replacing}, &data));
    return data;
}

static corpus *open_records(const char *records, unsigned replacing) {
    path_remove("a.jsonl");
    assert_ok(file_write("a.jsonl", (byte_span){records, (int64_t)strlen(records)}));
    return open_path("a.jsonl", replacing);
}

static document document_at(const corpus *data, int64_t index) {
    document record;
    assert_ok(corpus_document(data, index, &record));
    return record;
}

static uint64_t fingerprint_and_close(corpus *data) {
    uint64_t fingerprint = data->fingerprint;
    corpus_close(data);
    return fingerprint;
}

TEST(a_spool_is_read_and_overwritten_in_its_file_its_tail_and_across) {
    enum { BYTES = 7 << 20, STEP = 100003 };
    char *expected, *got;
    spool s = {0};
    assert_ok(RSP_NEW(expected, BYTES));
    assert_ok(RSP_NEW(got, BYTES));
    for (int64_t i = 0; i < BYTES; i++) expected[i] = (char)rsp_hash(0, (uint64_t)i);
    for (int64_t at = 0; at < BYTES; at += STEP)
        assert_ok(spool_append(&s, expected + at, rsp_min(STEP, BYTES - at)));
    assert_true(s.has_file && s.tail.count > 50);
    int64_t places[] = {0, BYTES - s.tail.count - 5, BYTES - 10};
    for (int64_t i = 0; i < RSP_COUNT(places); i++) {
        memcpy(expected + places[i], "overwritten", 10);
        assert_ok(spool_overwrite(&s, places[i], "overwritten", 10));
    }
    for (int64_t at = 0; at < BYTES; at += STEP + 7)
        assert_ok(spool_read(&s, at, got + at, rsp_min(STEP + 7, BYTES - at)));
    assert_memory_equal(got, expected, BYTES);
    spool_free(&s), free(expected), free(got);
}

TEST(a_catalog_tells_apart_bytes_with_one_hash) {
    const uint64_t twins[2][2] = {{1, rsp_hash(0, 1)}, {2, rsp_hash(0, 2)}};
    assert_true(rsp_hash_bytes(0, twins[0], sizeof twins[0]) == rsp_hash_bytes(0, twins[1], sizeof twins[1]));
    interner known = {0};
    for (int64_t i = 0, number; i < 4; i++) {
        assert_ok(interner_number(&known, (byte_span){(const char *)twins[i % 2], sizeof twins[0]}, &number));
        assert_int_equal(number, i % 2);
    }
    interner_free(&known);
}

TEST(any_part_of_a_rollout_is_fetched) {
    corpus *data = open_records(RECORDS, 0);
    document record = document_at(data, 2);
    int32_t tokens[3];
    float logprob;
    assert_ok(corpus_ids(data, &record, (rsp_range){1, 4}, tokens));
    assert_memory_equal(tokens, ((int32_t[]){7, 8, 9}), sizeof tokens);
    assert_ok(corpus_labels(data, &record, (rsp_range){1, 4}, tokens));
    assert_memory_equal(tokens, ((int32_t[]){NO_LABEL, NO_LABEL, 9}), sizeof tokens);
    assert_ok(corpus_logprobs(data, &record, REF_POLICY, (rsp_range){3, 4}, &logprob));
    assert_near(logprob, -1.5, 0);
    assert_error(corpus_ids(data, &record, (rsp_range){3, 5}, tokens), RSP_INVALID, "a.jsonl:3");
    corpus_close(data);

    byte_list text = {0};
    data = open_records(RECORDS, 1 << OLD_POLICY), record = document_at(data, 2);
    assert_ok(corpus_logprobs(data, &record, REF_POLICY, (rsp_range){3, 4}, &logprob));
    assert_near(logprob, -1.5, 0);
    assert_ok(corpus_record(data, &record, &text));
    assert_true(span_starts_with(span_of(&text),
                                 (byte_span)SPAN_LITERAL("{\"prompt_ids\":[6,7],\"response_ids\":[8,9]")));
    corpus_close(data), free(text.items);
}

TEST(rollouts_are_related_also_once_they_have_left_memory) {
    enum { GROUPS = 15000, MEMBERS = 3, ROLLOUTS = GROUPS * MEMBERS };
    FILE *stream;
    assert_ok(file_create("a.jsonl", &stream));
    for (int i = 0; i < ROLLOUTS; i++)
        fprintf(stream, "{\"prompt_ids\": [%d], \"response_ids\": [1], \"group\": %d, \"reward\": %d}\n",
                i % GROUPS, i % GROUPS, i / GROUPS);
    assert_ok(file_finish(stream, "a.jsonl", RSP_OK));
    corpus *data = open_path("a.jsonl", 0);
    for (int64_t i = 0; i < ROLLOUTS; i++) {
        document record = document_at(data, i);
        int64_t reward = i / GROUPS;
        assert_int_equal(record.first_with_prompt, i % GROUPS);
        assert_int_equal(record.next_with_prompt, i + GROUPS < ROLLOUTS ? i + GROUPS : 0);
        assert_near(record.advantage, (double)reward - 1, 1e-5);
    }
    corpus_close(data);
}

/* Checkpoints store it: with another value here, none that exists could be resumed. */
TEST(the_fingerprint_never_changes) {
    assert_int_equal(fingerprint_and_close(open_records(RECORDS, 0)), 0xae9ed8553ea6e329U);
}

TEST(the_fingerprint_covers_all_that_training_sees) {
    static const char *const CHANGES[][2] = {
        {"[1, 2, 3]", "[1, 2, 4]"},
        {"[1, 2, 3]", "[1, 2]}{\"input_ids\": [3]"},
        {"[1, 2, 3]", "[1, 2, 3], \"labels\": [1, 2, 3]"},
        {"[-100, 5]", "[4, 5]"},
        {"[0, 1]", "[0, 0]"},
        {"-0.5", "-0.25"},
        {"-1.5", "-1.25"},
        {"[6], \"response_ids\": [7]", "[6, 7], \"response_ids\": []"},
        {"\"advantage\": 2", "\"advantage\": 3"},
        {"\"reward\": 3", "\"reward\": 0"},
        {"\"a\"", "\"b\""},
    };
    uint64_t original = fingerprint_and_close(open_records(RECORDS, 0));
    for (int64_t i = 0; i < RSP_COUNT(CHANGES); i++) {
        char changed[2 * sizeof RECORDS];
        const char *at = strstr(RECORDS, CHANGES[i][0]);
        snprintf(changed, sizeof changed, "%.*s%s%s", (int)(at - RECORDS), RECORDS, CHANGES[i][1],
                 at + strlen(CHANGES[i][0]));
        REQUIRE(fingerprint_and_close(open_records(changed, 0)) != original, "%s", changed);
    }
}

TEST(the_fingerprint_does_not_depend_on_the_format) {
    corpus *data, *both;
    megatron_pair pair;
    assert_ok(corpus_of_ids((int32_t[]){1, 2, 3}, (int64_t[]){2, 0, 1}, 3, &data));
    assert_ok(megatron_name("a", &pair));
    assert_ok(megatron_write(&pair, data, 10));
    uint64_t expected = fingerprint_and_close(data);
    const char *records = "[{\"input_ids\": [1, 2]}, {\"input_ids\": []}, {\"input_ids\": [3]}]";
    assert_int_equal(fingerprint_and_close(open_records(records, 0)), expected);
    assert_ok(corpus_open((const char *[]){"a.idx", "a.bin"}, 2, (read_options){.vocabulary = 10}, &both));
    assert_int_equal(fingerprint_and_close(both), expected);
}

enum { LONG_TOKENS = 1 << 24 };

/* One document of 128 MiB, which are zeros that take no disk space but for one id. */
static corpus *open_long_pair(int64_t token, int64_t id) {
    const struct __attribute__((packed)) {
        megatron_header header;
        int32_t length;
        int64_t offset, boundaries[2];
    } index = {{MEGATRON_MAGIC, MEGATRON_VERSION, MEGATRON_INT64, 1, 2}, LONG_TOKENS, 0, {0, 1}};
    FILE *stream;
    path_remove("a.idx"), path_remove("a.bin");
    assert_ok(file_write("a.idx", (byte_span){(const char *)&index, sizeof index}));
    assert_ok(file_create("a.bin", &stream));
    assert_int_equal(ftruncate(fileno(stream), LONG_TOKENS * (int64_t)sizeof id), 0);
    assert_int_equal(pwrite(fileno(stream), &id, sizeof id, token * (int64_t)sizeof id), sizeof id);
    assert_ok(file_finish(stream, "a.bin", RSP_OK));
    return open_path("a", 0);
}

TEST(late_ids_are_sampled_at_opening_and_checked_when_fetched) {
    const uint64_t pinned = 0xbd66c8f363318555U;
    assert_int_not_equal(fingerprint_and_close(open_long_pair(LONG_TOKENS - LONG_TOKENS / 4, 1)), pinned);
    corpus *data = open_long_pair(LONG_TOKENS - 1, 50000);
    assert_int_equal(data->fingerprint, pinned);
    document record = document_at(data, 0);
    rsp_range last = {LONG_TOKENS - 1, LONG_TOKENS};
    int32_t id;
    assert_error(corpus_ids(data, &record, last, &id), RSP_INVALID, "a.bin:1: token id 50000 is outside");
    assert_int_equal(truncate("a.bin", 8), 0);
    assert_error(corpus_labels(data, &record, last, &id), RSP_INVALID, "cut short");
    corpus_close(data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_spool_is_read_and_overwritten_in_its_file_its_tail_and_across),
        cmocka_unit_test(a_catalog_tells_apart_bytes_with_one_hash),
        IN_NEW_FOLDER(any_part_of_a_rollout_is_fetched),
        IN_NEW_FOLDER(rollouts_are_related_also_once_they_have_left_memory),
        IN_NEW_FOLDER(the_fingerprint_never_changes),
        IN_NEW_FOLDER(the_fingerprint_covers_all_that_training_sees),
        IN_NEW_FOLDER(the_fingerprint_does_not_depend_on_the_format),
        IN_NEW_FOLDER(late_ids_are_sampled_at_opening_and_checked_when_fetched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
