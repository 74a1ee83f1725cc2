/* A path is walked to files, and a file's ending says how it splits into documents. */
#include <dirent.h>
#include <math.h>
#include <strings.h>
#include <sys/stat.h>

#include "io/file.h"
#include "io/message.h"
#include "io/reader.h"
#include "io/text.h"

/* Documents */

rsp_status document_blame(const document *record) {
    if (record->line == 0) return RSP_FAIL(RSP_INVALID, "%s: %s", record->file, rsp_last_error());
    return RSP_FAIL(RSP_INVALID, "%s:%" PRId64 ": %s", record->file, record->line, rsp_last_error());
}

static void start_document(reader *in, int64_t line) {
    in->open = (document){.start = in->data->ids.count,
                          .file = in->file,
                          .line = line,
                          .eldest = in->data->documents.count,
                          .advantage = NAN};
}

static rsp_status end_document(reader *in) {
    dataset *data = in->data;
    for (int64_t i = data->labels.count; i < data->ids.count; i++)
        RSP_TRY(RSP_PUSH(data->labels, data->ids.items[i]));
    in->open.length = data->ids.count - in->open.start;
    return RSP_PUSH(data->documents, in->open);
}

/* Files */

static rsp_status visit_record(void *context, json_object *record, int64_t line) {
    start_document(context, line);
    RSP_TRY(read_record(context, record));
    return end_document(context);
}

static rsp_status read_records_file(reader *in) { return json_read_records(in->file, visit_record, in); }

static rsp_status read_text_file(reader *in) {
    start_document(in, 0);
    byte_list text = {0};
    rsp_status status = text_read_file(in->file, &text);
    if (status == RSP_OK) {
        if (text.count > 1 && memcmp(text.items, "{\"", 2) == 0)
            message_print(
                "warning: %s looks like JSON, but is read as one text; name it .jsonl if it holds records",
                in->file);
        status = read_text(in, span_of(&text));
        if (status != RSP_OK) rsp_set_error("%s: %s", in->file, rsp_last_error());
    }
    free(text.items);
    return status == RSP_OK ? end_document(in) : status;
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

rsp_status dataset_read(const char *path, reading how, dataset *data) {
    *data = (dataset){0};
    reader in = {.data = data, .how = how};
    rsp_status status = path_is_folder(path) ? read_folder(&in, path) : read_file(&in, path);
    if (status == RSP_OK && data->documents.count == 0)
        status = RSP_FAIL(RSP_INVALID, "%s holds no document; give text files or JSON Lines records", path);
    if (status == RSP_OK) status = relate_rollouts(&in);
    tokenizer_free(in.encoder);
    json_object_put(in.groups);
    free(in.rewards.items);
    if (status != RSP_OK) dataset_free(data);
    return status;
}

void dataset_free(dataset *data) {
    for (int64_t i = 0; i < data->files.count; i++) free(data->files.items[i]);
    free(data->files.items);
    for (int64_t i = 0; i < data->records.count; i++) free(data->records.items[i]);
    free(data->records.items);
    for (policy p = 0; p < POLICIES; p++) free(data->logprobs[p].items);
    free(data->documents.items);
    free(data->ids.items);
    free(data->labels.items);
    *data = (dataset){0};
}
