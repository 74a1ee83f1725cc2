/* Opens a corpus: it expands paths into files, and picks a reader for each by its ending. */
#include <strings.h>

#include "data/megatron.h"
#include "data/reader.h"
#include "os/file.h"
#include "os/message.h"

/* Files */

/* A .bin file that is not text is often half of a Megatron pair whose index is missing. */
static rsp_status read_lone_bin_file(reader *in) {
    rsp_status status = read_text_file(in);
    if (status != RSP_INVALID) return status;
    return RSP_FAIL(status, "%s; if it holds Megatron's ids, put its .idx beside it", rsp_last_error());
}

static rsp_status read_table(reader *in) {
    if (in->how.conventions == 1) return read_text_file(in);
    return RSP_FAIL(
        RSP_UNSUPPORTED,
        "%s is a table, whose rows would be read as one text; save it as JSON Lines, or name it .txt "
        "if that is meant",
        in->file);
}

/* A file is read by the first row that has its extension, in upper or lower case. The last row matches
 * all. */
static const struct file_kind {
    const char *ending;
    rsp_status (*read)(reader *in);
} FILE_KINDS[] = {
    {".jsonl", read_records_file}, {".ndjson", read_records_file}, {".json", read_records_file},
    {".bin", read_lone_bin_file},  {".csv", read_table},           {".tsv", read_table},
    {"", read_text_file},
};

/* These may follow the extension. Whether a file is compressed is decided by its content alone. */
static const char *const COMPRESSED_ENDINGS[] = {".gz", ".zst", ".zstd"};

static bool has_ending(const char *path, size_t length, const char *ending) {
    return length >= strlen(ending) &&
           strncasecmp(path + length - strlen(ending), ending, strlen(ending)) == 0;
}

static const struct file_kind *kind_of(const char *path) {
    size_t length = strlen(path);
    for (int64_t i = 0; i < RSP_COUNT(COMPRESSED_ENDINGS); i++)
        if (has_ending(path, length, COMPRESSED_ENDINGS[i])) length -= strlen(COMPRESSED_ENDINGS[i]);
    const struct file_kind *kind = FILE_KINDS;
    while (!has_ending(path, length, kind->ending)) kind++;
    return kind;
}

/* Whether `path` is one file of a Megatron pair, or does not exist and is the prefix of a pair. */
static bool names_pair(const char *path, megatron_pair *pair) {
    bool is_half = string_ends_with(path, ".bin") || string_ends_with(path, ".idx");
    if ((!is_half && path_exists(path)) || megatron_name(path, pair) != RSP_OK) return false;
    int halves = path_exists(pair->ids) + path_exists(pair->index);
    return halves >= (is_half ? 2 : 1);
}

static rsp_status read_file(reader *in, const char *path) {
    megatron_pair pair;
    bool paired = names_pair(path, &pair);
    RSP_TRY(string_list_add(&in->data->files, paired ? pair.ids : path));
    in->file = in->data->files.items[in->data->files.count - 1];
    return paired ? read_megatron_file(in, pair.index) : kind_of(path)->read(in);
}

/* If both files of a pair are listed, the pair is read once, at its .bin. */
static bool is_index(const char *path, megatron_pair *pair) {
    return string_ends_with(path, ".idx") && names_pair(path, pair);
}

/* Folders */

static rsp_status read_folder(reader *in, const char *folder) {
    string_list files = {0};
    rsp_status status = data_folder_list(folder, &in->how, &files);
    for (int64_t i = 0; status == RSP_OK && i < files.count; i++)
        if (!is_index(files.items[i], &(megatron_pair){0})) status = read_file(in, files.items[i]);
    string_list_free(&files);
    return status;
}

/* Paths */

static rsp_status read_path(reader *in, const char *path) {
    int64_t before = corpus_documents(in->data);
    RSP_TRY(path_is_folder(path) ? read_folder(in, path) : read_file(in, path));
    if (corpus_documents(in->data) > before) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s holds no document; give text files or JSON Lines records", path);
}

static bool is_among(const char *path, const char *const *paths, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (strcmp(paths[i], path) == 0) return true;
    return false;
}

static rsp_status read_paths(reader *in, const char *const *paths, int64_t count) {
    megatron_pair pair;
    for (int64_t i = 0; i < count; i++)
        if (!is_index(paths[i], &pair) || !is_among(pair.ids, paths, count)) RSP_TRY(read_path(in, paths[i]));
    RSP_TRY(fields_check_unknown(&in->fields));
    if (in->data->unwanted > 0 && !in->how.is_quiet)
        message_print("%" PRId64 " of the records are marked as not for training, and are left out",
                      in->data->unwanted);
    return find_advantages(in);
}

rsp_status corpus_open(const char *const *paths, int64_t count, read_options how, corpus **opened) {
    reader in;
    rsp_status status = reader_start(&in, how);
    if (status == RSP_OK) status = read_paths(&in, paths, count);
    return reader_finish(&in, status, opened);
}
