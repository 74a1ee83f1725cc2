/* Weights files and model folders. Each test runs in an empty folder of its own. */
#include <glob.h>
#include <unistd.h>

#include "checkpoint/side_files.h"
#include "formats/model_folder.h"
#include "formats/text.h"
#include "os/file.h"
#include "support/folder.h"

#define ENTRY(name, type, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

typedef struct whole_tensor {
    const char *name;
    tensor_shape shape;
    rsp_type type;
    const float *values;
} whole_tensor;

/* Each tensor's second half goes first. */
static rsp_status write_tensors(const char *path, const whole_tensor *tensors, int64_t count) {
    tensor_to_write listed[4] = {0};
    safetensors_writer writer;
    for (int64_t i = 0; i < count; i++)
        listed[i] = (tensor_to_write){tensors[i].name, tensors[i].shape, tensors[i].type};
    rsp_status status = safetensors_create(path, listed, count, 0, &writer);
    for (int64_t i = 0; status == RSP_OK && i < count; i++) {
        int64_t all = tensors[i].shape.sizes[0] * (tensors[i].shape.dims > 1 ? tensors[i].shape.sizes[1] : 1);
        assert_ok(safetensors_put(&writer, i, all / 2, all - all / 2, tensors[i].values + all / 2));
        assert_ok(safetensors_put(&writer, i, 0, all / 2, tensors[i].values));
    }
    return safetensors_finish(&writer, status);
}

static const float VALUES[] = {1, -2, 0.5F, 96};
static const whole_tensor A = {"a", {1, {4}}, RSP_F32, VALUES}, B = {"b", {2, {1, 2}}, RSP_BF16, VALUES + 2};

static void write_text(const char *path, const char *text) {
    path_remove(path);
    assert_ok(file_write(path, (byte_span){text, (int64_t)strlen(text)}));
}

static void write_by_hand(const char *header, const void *data, size_t bytes) {
    uint64_t length = strlen(header);
    FILE *stream = fopen(WEIGHTS_FILE, "wb");
    assert_non_null(stream);
    fwrite(&length, sizeof length, 1, stream);
    fputs(header, stream);
    fwrite(data, 1, bytes, stream);
    assert_int_equal(fclose(stream), 0);
}

static rsp_status try_to_open(void) {
    weights opened;
    rsp_status status = weights_open(".", &opened);
    weights_close(&opened);
    return status;
}

static void assert_holds(const weights *opened, const char *name, const float *expected, int64_t count) {
    float values[RSP_COUNT(VALUES)];
    const stored_tensor *tensor = weights_find(opened, name);
    assert_non_null(tensor);
    assert_int_equal(tensor->elements, count);
    assert_ok(safetensors_read(tensor, 0, count, values));
    assert_memory_equal(values, expected, (size_t)count * sizeof *values);
}

static void unaligned_tensors_are_read_beside_buffers_of_other_types(void **state) {
    (void)state;
    static const char HEADER[] =
        "{\"__metadata__\":{\"format\":\"pt\"}," ENTRY("single", "F32", "", "7,11") //
        "," ENTRY("mask", "BOOL", "1", "0,1") "," ENTRY("half", "F16", "2", "1,5")  //
        "," ENTRY("brain", "BF16", "1,1", "5,7") "," ENTRY("empty", "F32", "0,3", "5,5") "}";
    write_by_hand(HEADER, (uint8_t[]){1, 0x00, 0x3c, 0x00, 0xc0, 0x00, 0x3f, 0x00, 0x00, 0xc0, 0x42}, 11);
    weights opened;
    assert_ok(weights_open(".", &opened));
    assert_int_equal(opened.tensors.count, 5);
    assert_holds(&opened, "half", VALUES, 2);
    assert_holds(&opened, "brain", VALUES + 2, 1);
    assert_holds(&opened, "single", VALUES + 3, 1);
    assert_holds(&opened, "empty", VALUES, 0);
    assert_null(weights_find(&opened, "absent"));
    float value;
    assert_error(safetensors_read(weights_find(&opened, "mask"), 0, 1, &value), RSP_UNSUPPORTED, "BOOL");
    assert_error(safetensors_read(weights_find(&opened, "half"), 2, 1, &value), RSP_INVALID,
                 "has 2 elements");
    weights_close(&opened);
}

static void any_slice_of_each_type_survives_a_round_trip(void **state) {
    (void)state;
    enum { COUNT = 3 * 6667, FIRST = 77 };
    static float values[COUNT], read[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = (float)(i % 251 - 125) / 4; /* exact in every type */
    const whole_tensor tensors[] = {
        {"brain \"é\"", {2, {3, COUNT / 3}}, RSP_BF16, values},
        {"single", {1, {COUNT}}, RSP_F32, values},
        {"small", {1, {COUNT}}, RSP_F16, values},
    };
    assert_ok(write_tensors(WEIGHTS_FILE, tensors, RSP_COUNT(tensors)));
    weights opened;
    assert_ok(weights_open(".", &opened));
    for (int64_t i = 0; i < RSP_COUNT(tensors); i++) {
        const stored_tensor *tensor = &opened.tensors.items[i];
        assert_string_equal(tensor->name, tensors[i].name);
        assert_int_equal(tensor->type, tensors[i].type);
        assert_int_equal(tensor->shape.dims, tensors[i].shape.dims);
        assert_memory_equal(tensor->shape.sizes, tensors[i].shape.sizes, sizeof tensor->shape.sizes);
        assert_int_equal(tensor->start % (tensor->type == RSP_F32 ? 4 : 2), 0);
        memset(read, 0, sizeof read);
        assert_ok(safetensors_read(tensor, FIRST, COUNT - FIRST, read));
        assert_memory_equal(read, values + FIRST, (COUNT - FIRST) * sizeof *read);
    }
    weights_close(&opened);
}

static void a_file_is_never_overwritten(void **state) {
    (void)state;
    assert_ok(write_tensors(WEIGHTS_FILE, &A, 1));
    assert_error(write_tensors(WEIGHTS_FILE, &B, 1), RSP_INVALID, "exists");
    assert_ok(try_to_open());
}

static void a_file_cut_anywhere_is_refused_also_once_open(void **state) {
    (void)state;
    weights opened;
    assert_ok(write_tensors(WEIGHTS_FILE, &A, 1));
    assert_ok(weights_open(".", &opened));
    for (int64_t size = opened.tensors.items[0].end - 1; size >= 0; size--) {
        float values[RSP_COUNT(VALUES)];
        assert_int_equal(truncate(WEIGHTS_FILE, size), 0);
        assert_error(try_to_open(), RSP_INVALID, "cut short");
        assert_error(safetensors_read(&opened.tensors.items[0], 0, 4, values), RSP_INVALID, "cut short");
    }
    weights_close(&opened);
}

static void a_damaged_header_is_refused(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"{" ENTRY("a", "F32", "3", "0,8") "}", "do not fit its shape"},
        {"{" ENTRY("a", "F32", "2", "8,0") "}", "impossible offsets"},
        {"{" ENTRY("a", "F32", "2", "-8,0") "}", "impossible offsets"},
        {"{" ENTRY("a", "U8", "8", "0,9223372036854775807") "}", "impossible offsets"},
        {"{" ENTRY("a", "F32", "2", "0") "}", "impossible offsets"},
        {"{" ENTRY("a", "F32", "-1,-2", "0,8") "}", "impossible shape"},
        {"{" ENTRY("a", "F32", "4294967296,4294967296", "0,0") "}", "impossible shape"},
        {"{" ENTRY("a", "F32", "1,1,1,1,1,1,1,1,2", "0,8") "}", "too many dimensions"},
        {"{" ENTRY("a", "F32", "2", "0,8") "," ENTRY("b", "F32", "1", "4,8") "}", "overlaps"},
        {"{" ENTRY("a", "F32", "1", "4,8") "}", "gap"},
        {"{" ENTRY("a", "F32", "1", "0,4") "}", "4 bytes follow"},
        {"{\"a\":7}", "no type"},
        {"{}", "no tensor"},
        {"[]", "not a JSON object"},
        {"{\"a\":", "not valid JSON"},
        {"", "not valid JSON"},
    };
    for (int64_t i = 0; i < RSP_COUNT(CASES); i++) {
        write_by_hand(CASES[i][0], VALUES, 8);
        assert_error(try_to_open(), RSP_INVALID, CASES[i][1]);
    }
}

static void what_stands_in_place_of_weights_is_named(void **state) {
    (void)state;
    assert_error(try_to_open(), RSP_INVALID, "has neither model.safetensors");
    write_text(WEIGHTS_FILE, "version https://git-lfs.github.com/spec/v1\n");
    assert_error(try_to_open(), RSP_INVALID, "git lfs pull");
    write_text(WEIGHTS_FILE, "<!DOCTYPE html>");
    assert_error(try_to_open(), RSP_INVALID, "is no safetensors file");
}

static void shards_are_read_as_one(void **state) {
    (void)state;
    assert_ok(write_tensors("one", &B, 1));
    assert_ok(write_tensors("blob", &A, 1));
    assert_int_equal(symlink("blob", "two"), 0);
    write_text(INDEX_FILE, "{\"weight_map\": {\"b\": \"one\", \"a\": \"two\"}}");
    weights opened;
    assert_ok(weights_open(".", &opened));
    assert_int_equal(opened.tensors.count, 2);
    assert_holds(&opened, "a", VALUES, 4);
    assert_holds(&opened, "b", VALUES + 2, 2);
    weights_close(&opened);
}

static void a_wrong_index_is_refused(void **state) {
    (void)state;
    static const char *const CASES[][2] = {
        {"{\"weight_map\": {\"a\": \"../one\"}}", "beside the index"},
        {"{\"weight_map\": {\"a\": \"..\"}}", "beside the index"},
        {"{\"weight_map\": {\"a\": \"/one\"}}", "beside the index"},
        {"{\"weight_map\": {\"a\": 1}}", "beside the index"},
        {"{\"weight_map\": {\"a\": \"one\", \"b\": \"gone\"}}", "gone: No such file"},
        {"{\"weight_map\": {\"a\": \"one\", \"b\": \"one\"}}", "lacks tensor b"},
        {"{\"weight_map\": {\"a\": \"one\", \"b\": \"two\"}}", "tensor a is in both"},
        {"{\"weight_map\": {}}", "no tensor"},
        {"{}", "no weight_map"},
    };
    assert_ok(write_tensors("one", &A, 1));
    assert_ok(write_tensors("two", (whole_tensor[]){A, B}, 2));
    for (int64_t i = 0; i < RSP_COUNT(CASES); i++) {
        write_text(INDEX_FILE, CASES[i][0]);
        assert_error(try_to_open(), RSP_INVALID, CASES[i][1]);
    }
}

static void a_written_folder_has_the_new_type_and_the_sources_other_files(void **state) {
    (void)state;
    write_text(CONFIG_FILE, "{\"torch_dtype\": \"float32\", \"eps\": 1e-05, \"limit\": [Infinity, NaN], "
                            "\"huge\": 1000000000000000019884624838656}");
    write_text("blob", "{ }");
    assert_int_equal(symlink("blob", TOKENIZER_FILE), 0);
    json *config;
    assert_ok(json_read_file(CONFIG_FILE, &config));
    assert_ok(folder_make("run/model"));
    side_files described;
    assert_ok(side_files_read(".", ".", config, &described));
    assert_ok(side_files_write(&described, "run/model/", RSP_BF16));
    side_files_free(&described);
    json_free(config);

    assert_ok(json_read_file("run/model/" CONFIG_FILE, &config));
    assert_string_equal(json_show(config),
                        "{\"torch_dtype\":\"bfloat16\",\"eps\":1e-05,\"limit\":[Infinity,NaN],"
                        "\"huge\":1000000000000000019884624838656}");
    json_free(config);
    byte_list text = {0};
    assert_ok(text_read_file("run/model/" TOKENIZER_FILE, &text));
    assert_string_equal(text.items, "{ }");
    free(text.items);
}

static void a_file_that_cannot_be_finished_leaves_nothing(void **state) {
    (void)state;
    assert_error(write_tensors(WEIGHTS_FILE, (whole_tensor[]){A, A}, 2), RSP_INVALID, "two tensors");
    glob_t found;
    assert_int_equal(glob("model*", 0, NULL, &found), GLOB_NOMATCH);
    globfree(&found);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_NEW_FOLDER(unaligned_tensors_are_read_beside_buffers_of_other_types),
        IN_NEW_FOLDER(any_slice_of_each_type_survives_a_round_trip),
        IN_NEW_FOLDER(a_file_is_never_overwritten),
        IN_NEW_FOLDER(a_file_cut_anywhere_is_refused_also_once_open),
        IN_NEW_FOLDER(a_damaged_header_is_refused),
        IN_NEW_FOLDER(what_stands_in_place_of_weights_is_named),
        IN_NEW_FOLDER(shards_are_read_as_one),
        IN_NEW_FOLDER(a_wrong_index_is_refused),
        IN_NEW_FOLDER(a_written_folder_has_the_new_type_and_the_sources_other_files),
        IN_NEW_FOLDER(a_file_that_cannot_be_finished_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
