#include "train/checksums.h"

#include <dirent.h>

#include "io/durable.h"
#include "io/model_files.h"

enum { SUM_TEXT = 9 };

static rsp_status checksum_of(const char *folder, const char *name, char text[SUM_TEXT]) {
    char path[PATH_MAX];
    uint32_t sum;
    RSP_TRY(path_join(path, folder, name));
    RSP_TRY(file_checksum(path, &sum));
    snprintf(text, SUM_TEXT, "%08" PRIx32, sum);
    return RSP_OK;
}

typedef struct listing {
    const char *root;
    json *sums;
} listing;

static rsp_status add_checksum(void *context, const char *folder, const char *name) {
    const listing *to = context;
    char path[PATH_MAX], text[SUM_TEXT];
    RSP_TRY(path_join(path, folder, name));
    if (path_is_folder(path)) return folder_visit(path, add_checksum, context);
    RSP_TRY(checksum_of(folder, name, text));
    return json_set(to->sums, path + strlen(to->root) + 1, json_new_string(text));
}

rsp_status checksums_write(const char *folder) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, folder, CHECKSUMS_FILE));
    json *sums = json_new(JSON_OBJECT);
    rsp_status status = folder_visit(folder, add_checksum, &(listing){folder, sums});
    if (status == RSP_OK) status = json_write_file(path, sums);
    json_free(sums);
    return status;
}

static rsp_status check_file(const char *folder, const char *name, json *sum, bool reads) {
    char text[SUM_TEXT];
    bool is_template = strncmp(name, TEMPLATES_FOLDER "/", strlen(TEMPLATES_FOLDER "/")) == 0;
    if (!path_is_plain_name(is_template ? name + strlen(TEMPLATES_FOLDER "/") : name))
        return RSP_FAIL(RSP_INVALID, CHECKSUMS_FILE " lists %.80s", name);
    if (!reads) return RSP_OK;
    RSP_TRY(checksum_of(folder, name, text));
    return json_is_text(sum, text) ? RSP_OK : RSP_FAIL(RSP_INVALID, "%s does not match its checksum", name);
}

rsp_status checksums_check(const char *folder, json *sums, const char *name) {
    if (!json_get(sums, name)) return RSP_FAIL(RSP_INVALID, CHECKSUMS_FILE " lacks %s", name);
    return check_file(folder, name, json_get(sums, name), true);
}

/* Nobody edits tensors in place, and they are too large to read again. */
static bool is_as_written(const char *folder, const char *name, json *sum) {
    char path[PATH_MAX];
    return check_file(folder, name, sum, !string_ends_with(name, ".safetensors")) == RSP_OK &&
           path_join(path, folder, name) == RSP_OK && path_exists(path);
}

/* Counts hidden ones too, and those in the folder of templates. */
static int64_t count_files(const char *folder) {
    DIR *entries = opendir(folder);
    int64_t count = 0;
    char inner[PATH_MAX];
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        if (strcmp(entry->d_name, TEMPLATES_FOLDER) == 0 && path_join(inner, folder, entry->d_name) == RSP_OK)
            count += count_files(inner);
        else
            count += path_is_plain_name(entry->d_name);
    }
    if (entries) closedir(entries);
    return count;
}

bool checksums_cover(const char *folder, json *sums) {
    int64_t covered = 1;
    JSON_EACH (sums, member) {
        covered += is_as_written(folder, member.key, member.value);
    }
    return covered == count_files(folder);
}

void checksums_remove_covered(const char *folder, json *sums) {
    char path[PATH_MAX];
    JSON_EACH (sums, member) {
        if (is_as_written(folder, member.key, member.value) && path_join(path, folder, member.key) == RSP_OK)
            path_remove(path);
    }
    if (path_join(path, folder, CHECKSUMS_FILE) == RSP_OK) path_remove(path);
}
