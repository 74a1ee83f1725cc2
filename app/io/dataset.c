/* A path is walked to files, a file's ending says how it splits into documents, and a record's fields say
 * where its ids come from. Those readers only append ids and labels; end_document does the rest. */
#include "io/dataset.h"

#include <dirent.h>
#include <inttypes.h>
#include <strings.h>
#include <sys/stat.h>

#include "io/file.h"
#include "io/json.h"
#include "io/message.h"
#include "io/text.h"

typedef struct reader {
    dataset *data;
    const char *model_folder;
    int64_t vocabulary;
    tokenizer *encoder; /* NULL until some text needs it */
    const char *file;
} reader;

/* Documents */

static rsp_status check_id(const reader *in, const char *what, int64_t id, const char *question) {
    if (id >= 0 && id < in->vocabulary && id <= INT32_MAX) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s %" PRId64 " is outside this model's vocabulary (%" PRId64 "); %s", what,
                    id, in->vocabulary, question);
}

static rsp_status append_text(reader *in, byte_span text) {
    token_list *ids = &in->data->ids;
    int64_t start = ids->count;
    if (!in->encoder) RSP_TRY(tokenizer_load(in->model_folder, &in->encoder));
    RSP_TRY(tokenizer_encode(in->encoder, text, ids));
    for (int64_t i = start; i < ids->count; i++)
        RSP_TRY(check_id(in, "token id", ids->items[i], "does the tokenizer belong to another model?"));
    return RSP_OK;
}

static rsp_status end_document(reader *in, int64_t start, bool has_labels, int64_t line) {
    dataset *data = in->data;
    for (int64_t i = data->labels.count; i < data->ids.count; i++)
        RSP_TRY(RSP_PUSH(data->labels, data->ids.items[i]));
    return RSP_PUSH(data->documents, (document){start, data->ids.count - start, has_labels, in->file, line});
}

/* Records */

static rsp_status append_ids(reader *in, json_object *record, const char *field, token_list *list) {
    json_object *values = json_get(record, field);
    bool labels = list == &in->data->labels;
    if (json_length(values) < 0)
        return RSP_FAIL(RSP_INVALID, "%s is %.40s; it must be a list of integers", field, json_show(values));
    for (int64_t i = 0; i < json_length(values); i++) {
        int64_t id;
        if (!json_as_integer(json_at(values, i), &id))
            return RSP_FAIL(RSP_INVALID, "%s[%" PRId64 "] is %.40s; it must be an integer", field, i,
                            json_show(json_at(values, i)));
        if (!labels || id != NO_LABEL)
            RSP_TRY(check_id(in, labels ? "label" : "token id", id,
                             labels && id < 0 ? "a token without a target has the label -100"
                                              : "was the file tokenized for another model?"));
        RSP_TRY(RSP_PUSH(*list, (int32_t)id));
    }
    return RSP_OK;
}

/* Other fields may be ignored, but padding would be trained on as if it were text. */
static rsp_status check_unpadded(json_object *record) {
    json_object *mask = json_get(record, "attention_mask");
    for (int64_t i = 0; i < json_length(mask); i++)
        if (!json_object_get_boolean(json_at(mask, i)))
            return RSP_FAIL(RSP_INVALID,
                            "attention_mask[%" PRId64 "] marks padding; tokenize without padding", i);
    return RSP_OK;
}

static rsp_status read_ids_record(reader *in, json_object *record) {
    RSP_TRY(append_ids(in, record, "input_ids", &in->data->ids));
    RSP_TRY(check_unpadded(record));
    if (!json_get(record, "labels")) return RSP_OK;
    RSP_TRY(append_ids(in, record, "labels", &in->data->labels));
    int64_t ids = json_length(json_get(record, "input_ids")),
            labels = json_length(json_get(record, "labels"));
    if (ids == labels) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%" PRId64 " labels for %" PRId64 " input_ids; give one for each, unshifted",
                    labels, ids);
}

static rsp_status read_text_record(reader *in, json_object *record) {
    json_object *text = json_get(record, "text");
    if (!json_as_text(text).bytes)
        return RSP_FAIL(RSP_INVALID, "text is %.40s; it must be a string", json_show(text));
    if (json_get(record, "labels"))
        return RSP_FAIL(RSP_INVALID, "labels go with input_ids, not with text; add those or drop the labels");
    return append_text(in, json_as_text(text));
}

/* The first row whose field a record has decides. */
static const struct {
    const char *field;
    rsp_status (*read)(reader *in, json_object *record);
} RECORD_KINDS[] = {
    {"input_ids", read_ids_record},
    {"text", read_text_record},
};

static rsp_status read_record(void *context, json_object *record, int64_t line) {
    reader *in = context;
    int64_t start = in->data->ids.count;
    for (int64_t i = 0; i < RSP_COUNT(RECORD_KINDS); i++)
        if (json_get(record, RECORD_KINDS[i].field)) {
            RSP_TRY(RECORD_KINDS[i].read(in, record));
            return end_document(in, start, json_get(record, "labels"), line);
        }
    return RSP_FAIL(RSP_INVALID,
                    "a record must be an object with \"text\" or \"input_ids\", but this is %.80s",
                    json_show(record));
}

/* Files */

static rsp_status read_records_file(reader *in) { return json_read_records(in->file, read_record, in); }

static rsp_status read_text_file(reader *in) {
    int64_t start = in->data->ids.count;
    byte_list text = {0};
    rsp_status status = text_read_file(in->file, &text);
    if (status == RSP_OK) {
        if (text.count > 1 && memcmp(text.items, "{\"", 2) == 0)
            message_print(
                "warning: %s looks like JSON, but is read as one text; name it .jsonl if it holds records",
                in->file);
        status = append_text(in, span_of(&text));
        if (status != RSP_OK) rsp_set_error("%s: %s", in->file, rsp_last_error());
    }
    free(text.items);
    return status == RSP_OK ? end_document(in, start, false, 0) : status;
}

/* The first row whose ending a file has, in any case, decides. The last fits all. */
static const struct file_kind {
    const char *ending;
    rsp_status (*read)(reader *in);
} FILE_KINDS[] = {
    {".jsonl", read_records_file},
    {".ndjson", read_records_file},
    {".json", read_records_file},
    {"", read_text_file},
};

static bool has_ending(const char *path, const char *ending) {
    return strlen(path) >= strlen(ending) && strcasecmp(path + strlen(path) - strlen(ending), ending) == 0;
}

static rsp_status read_file(reader *in, const char *path) {
    RSP_TRY(RSP_PUSH(in->data->files, NULL));
    char **file = &in->data->files.items[in->data->files.count - 1];
    RSP_TRY(string_copy(file, path));
    in->file = *file;
    const struct file_kind *kind = FILE_KINDS;
    while (!has_ending(path, kind->ending)) kind++;
    return kind->read(in);
}

/* Folders */

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

/* By bytes and not by locale, so that every machine reads the same order. */
static int compare_entries(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

static rsp_status read_folder(reader *in, const char *folder);

static rsp_status read_entry(reader *in, const char *folder, const char *name) {
    char path[PATH_MAX];
    struct stat about;
    RSP_TRY(path_join(path, folder, name));
    if (stat(path, &about) != 0) return FILE_FAIL("open", path);
    if (S_ISDIR(about.st_mode)) return read_folder(in, path);
    if (S_ISREG(about.st_mode)) return read_file(in, path);
    return RSP_FAIL(RSP_INVALID, "%s is a pipe, socket or device; move it out of the data folder", path);
}

static rsp_status read_folder(reader *in, const char *folder) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_visible, compare_entries);
    if (count < 0) return FILE_FAIL("list", folder);
    rsp_status status = RSP_OK;
    for (int i = 0; i < count; i++) {
        if (status == RSP_OK) status = read_entry(in, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

rsp_status dataset_read(const char *path, const char *model_folder, int64_t vocabulary, dataset *data) {
    *data = (dataset){0};
    reader in = {.data = data, .model_folder = model_folder, .vocabulary = vocabulary};
    rsp_status status = path_is_folder(path) ? read_folder(&in, path) : read_file(&in, path);
    if (status == RSP_OK && data->documents.count == 0)
        status = RSP_FAIL(RSP_INVALID, "%s holds no document; give text files or JSON Lines records", path);
    tokenizer_free(in.encoder);
    if (status != RSP_OK) dataset_free(data);
    return status;
}

void dataset_free(dataset *data) {
    for (int64_t i = 0; i < data->files.count; i++) free(data->files.items[i]);
    free(data->files.items);
    free(data->documents.items);
    free(data->ids.items);
    free(data->labels.items);
    *data = (dataset){0};
}
