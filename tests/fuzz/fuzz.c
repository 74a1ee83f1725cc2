/* libFuzzer's entry. FUZZ_PARSER names a row of the table below. Each input is written into the working
 * folder, beside the sound files that test_fuzz.py has put there, and read as the program would read it. */
#include <zlib.h>

#include "base/integer.h"
#include "checkpoint/checkpoint.h"
#include "data/corpus.h"
#include "formats/safetensors.h"
#include "model/config_json.h"
#include "os/file.h"
#include "tokenizer/tokenizer.h"

enum { VOCABULARY = 256, MOST_VALUES = 4096 };

#define CHECKPOINT "run/checkpoints/step-00000001/"

static void insist(bool holds) {
    if (!holds) abort();
}

/* Returns whether the file was taken. A refusal must give a reason. */
static bool succeeds(rsp_status status) {
    insist(status == RSP_OK || rsp_last_error()[0]);
    return status == RSP_OK;
}

static void put(const char *path, const void *bytes, size_t length) {
    remove(path);
    FILE *file = fopen(path, "wb");
    insist(file && fwrite(bytes, 1, length, file) == length && fclose(file) == 0);
}

/* What a header promises can be read. */
static bool read_safetensors(const char *path) {
    safetensors_file file;
    float values[MOST_VALUES];
    bool taken = succeeds(safetensors_open(path, &file));
    for (int64_t i = 0; taken && i < file.tensors.count; i++) {
        const stored_tensor *tensor = &file.tensors.items[i];
        int64_t count = rsp_min(tensor->elements, MOST_VALUES);
        insist(succeeds(safetensors_read(tensor, tensor->elements - count, count, values)) ==
               tensor->readable);
    }
    safetensors_close(&file);
    return taken;
}

static bool read_tokenizer(const char *path) {
    (void)path;
    static const byte_span TEXT = SPAN_LITERAL("It's  ab 123<s> abab\n\n e\xcc\x81 \xf0\x9f\x99\x82 <s>");
    tokenizer *encoder;
    int32_list ids = {0};
    bool taken = succeeds(tokenizer_load(".", false, &encoder)) &&
                 succeeds(tokenizer_encode(encoder, TEXT, TEXT_START | TEXT_END, &ids));
    for (int64_t i = 0; i < ids.count; i++) insist(ids.items[i] >= 0);
    free(ids.items);
    tokenizer_free(encoder);
    return taken;
}

/* Every document of data that was taken has ids within the vocabulary. */
static bool read_data(const char *path) {
    corpus *data;
    int32_t ids[MOST_VALUES];
    if (!succeeds(corpus_open(&path, 1, (read_options){".", .vocabulary = VOCABULARY}, &data))) return false;
    for (int64_t i = 0; i < corpus_documents(data); i++) {
        document record;
        insist(corpus_document(data, i, &record) == RSP_OK);
        rsp_range tokens = {0, rsp_min(record.length, MOST_VALUES)};
        insist(corpus_ids(data, &record, tokens, ids) == RSP_OK);
        for (int64_t j = 0; j < tokens.end; j++) insist(ids[j] >= 0 && ids[j] < VOCABULARY);
    }
    corpus_close(data);
    return true;
}

static bool read_config(const char *path) {
    json *root;
    model_config config;
    bool taken = succeeds(json_read_file(path, &root)) && succeeds(config_read(root, path, &config));
    json_free(root);
    return taken;
}

static bool read_checkpoint(const char *path) {
    (void)path;
    static source from = {.group_count = 2};
    if (!from.data)
        insist(corpus_open(&(const char *){"sound.jsonl"}, 1, (read_options){".", .vocabulary = VOCABULARY},
                           &from.data) == RSP_OK);
    checkpoint found;
    data_position at;
    bool taken = succeeds(checkpoint_find("run", &found)) &&
                 succeeds(checkpoint_positions(&found, &(dataset){.sources = {&from, 1, 1}}, &at));
    insist(!taken || (at.epoch >= 0 && at.member >= 0 && at.group >= 0 && at.group < from.group_count));
    checkpoint_free(&found);
    return taken;
}

/* With its checksum put right, or nothing would get past that. */
static bool read_state(const char *path) {
    byte_list state = {0};
    json *sums;
    char sum[16];
    FILE *file = fopen(path, "rb");
    insist(file && file_read_until(file, path, INT32_MAX, &state) == RSP_OK && fclose(file) == 0);
    snprintf(sum, sizeof sum, "%08lx", crc32(0, (const Bytef *)state.items, (uInt)state.count));
    insist(json_read_file(CHECKPOINT "checksums.json", &sums) == RSP_OK);
    insist(json_set(sums, "state.json", json_new_string(sum)) == RSP_OK);
    remove(CHECKPOINT "checksums.json");
    insist(json_write_file(CHECKPOINT "checksums.json", sums) == RSP_OK);
    json_free(sums);
    free(state.items);
    return read_checkpoint(path);
}

static const struct parser {
    const char *name, *path;
    bool (*read)(const char *path);
} PARSERS[] = {
    {"safetensors", "model.safetensors", read_safetensors},
    {"tokenizer", "tokenizer.json", read_tokenizer},
    {"index", "data.idx", read_data},
    {"records", "data.jsonl", read_data},
    {"text", "data.txt", read_data},
    {"config", "config.json", read_config},
    {"state", CHECKPOINT "state.json", read_state},
    {"checksums", CHECKPOINT "checksums.json", read_checkpoint},
};

static int64_t inputs_taken;

static void report(void) { printf("%" PRId64 " inputs were taken\n", inputs_taken); }

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static const struct parser *chosen;
    if (!chosen) {
        const char *name = getenv("FUZZ_PARSER");
        for (int64_t i = 0; name && i < RSP_COUNT(PARSERS); i++)
            if (strcmp(PARSERS[i].name, name) == 0) chosen = &PARSERS[i];
        insist(chosen && atexit(report) == 0);
    }
    rsp_set_error("%s", "");
    put(chosen->path, bytes, length);
    inputs_taken += chosen->read(chosen->path);
    return 0;
}
