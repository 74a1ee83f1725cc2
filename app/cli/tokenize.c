/* Implements `ringspan tokenize`: it reads data as training does, and writes it as ids that need no
 * tokenizer. */
#include "cli/commands.h"
#include "data/corpus.h"
#include "data/megatron.h"
#include "formats/model_folder.h"
#include "hub/locate.h"
#include "os/atomic.h"
#include "os/message.h"

enum { BLOCK_TOKENS = 4096 };

/* A folder may hold only a tokenizer. Any id will do then. */
static rsp_status read_vocabulary(const char *folder, int64_t *vocabulary) {
    const char *path = PATH_IN(folder, CONFIG_FILE);
    json *config = NULL;
    *vocabulary = INT32_MAX;
    if (path_exists(path)) RSP_TRY(json_read_file(path, &config));
    rsp_status status = error_in(path, json_read_integer(config, "vocab_size", 0, INT64_MAX, vocabulary));
    json_free(config);
    return status;
}

/* JSON Lines */

typedef rsp_status fetcher(const corpus *data, const document *record, rsp_range tokens, int32_t *values);

static rsp_status print_field(FILE *stream, const char *opening, const corpus *data, const document *record,
                              fetcher *fetch) {
    int32_t values[BLOCK_TOKENS];
    fputs(opening, stream);
    for (int64_t at = 0; at < record->length; at += BLOCK_TOKENS) {
        rsp_range block = {at, rsp_min(at + BLOCK_TOKENS, record->length)};
        RSP_TRY(fetch(data, record, block, values));
        for (int64_t i = 0; i < rsp_length(block); i++) fprintf(stream, at + i ? ", %d" : "%d", values[i]);
    }
    fputc(']', stream);
    return RSP_OK;
}

static rsp_status print_template(FILE *stream, const char *template) {
    json *value = json_new_string(template);
    byte_list text = {0};
    rsp_status status = value ? json_print(value, false, &text) : RSP_NO_MEMORY;
    if (status == RSP_OK) fprintf(stream, ", \"chat_template\": %s", text.items);
    free(text.items);
    json_free(value);
    return status;
}

static rsp_status print_records(FILE *stream, const corpus *data) {
    for (int64_t i = 0; i < corpus_documents(data); i++) {
        document record;
        RSP_TRY(corpus_document(data, i, &record));
        RSP_TRY(print_field(stream, "{\"input_ids\": [", data, &record, corpus_ids));
        if (record.has_labels) RSP_TRY(print_field(stream, ", \"labels\": [", data, &record, corpus_labels));
        if (i == 0 && data->chat_template) RSP_TRY(print_template(stream, data->chat_template));
        fputs("}\n", stream);
    }
    return RSP_OK;
}

static rsp_status write_records(const char *path, const corpus *data) {
    atomic_file file;
    if (!path) return print_records(stdout, data);
    RSP_TRY(atomic_file_open(path, &file));
    RSP_TRY(atomic_file_close(&file, print_records(file.stream, data)));
    if (string_ends_with(path, ".bin"))
        message_print("%s holds JSON Lines; for Megatron's .bin and .idx, pass --format megatron", path);
    return RSP_OK;
}

/* The subcommand */

static rsp_status check_out(const options *given, megatron_pair *pair) {
    if (!given->as_megatron) return given->out ? path_check_unused(given->out) : RSP_OK;
    if (!given->out || string_ends_with(given->out, "/"))
        return RSP_FAIL(RSP_INVALID, "--format megatron writes two files; name them with --out NAME.bin");
    RSP_TRY(megatron_name(given->out, pair));
    RSP_TRY(path_check_unused(pair->ids));
    return path_check_unused(pair->index);
}

rsp_status run_tokenize(options *given) {
    rsp_status status;
    megatron_pair pair;
    model_location at;
    corpus *data = NULL;
    RSP_TRY(check_out(given, &pair));
    RSP_TRY_OR_DONE(model_locate(given->model, HUB_TOKENIZER, &at));
    RSP_TRY_OR_DONE(model_fetch_rest(&at));
    read_options how = options_for_reading(given);
    how.model_folder = at.tokenizer;
    RSP_TRY_OR_DONE(read_vocabulary(at.base, &how.vocabulary));
    RSP_TRY_OR_DONE(corpus_open(&given->data, 1, how, &data));
    status =
        given->as_megatron ? megatron_write(&pair, data, how.vocabulary) : write_records(given->out, data);
done:
    corpus_close(data);
    model_location_free(&at);
    return status;
}
