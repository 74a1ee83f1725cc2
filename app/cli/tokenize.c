/* ringspan tokenize: reads data as training does, and writes it as ids that need no tokenizer. */
#include "cli/options.h"
#include "io/corpus.h"
#include "io/draft.h"
#include "io/megatron.h"
#include "io/message.h"
#include "io/model_files.h"
#include "io/model_location.h"

enum { BLOCK_TOKENS = 4096 };

/* A folder may hold only a tokenizer. Any id will do then. */
static rsp_status read_vocabulary(const char *folder, int64_t *vocabulary) {
    char path[PATH_MAX];
    json *config;
    *vocabulary = INT32_MAX;
    RSP_TRY(path_join(path, folder, CONFIG_FILE));
    if (!path_exists(path)) return RSP_OK;
    RSP_TRY(json_read_file(path, &config));
    json *size = json_get(config, "vocab_size");
    rsp_status status = RSP_OK;
    if (size && !json_as_integer(size, vocabulary))
        status =
            RSP_FAIL(RSP_INVALID, "%s: vocab_size is %.40s; it must be an integer", path, json_show(size));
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
        if (i == 0 && corpus_chat_template(data)) RSP_TRY(print_template(stream, corpus_chat_template(data)));
        fputs("}\n", stream);
    }
    return RSP_OK;
}

static rsp_status write_records(const char *path, const corpus *data) {
    draft_file draft;
    if (!path) return print_records(stdout, data);
    RSP_TRY(draft_start(path, &draft));
    RSP_TRY(draft_finish(&draft, print_records(draft.stream, data)));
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
    reading how = options_reading(given);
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
