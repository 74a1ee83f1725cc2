/* Writes, finds, checks and removes checkpoint folders: all but their tensors. */
#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <zlib.h>

#include "formats/json.h"
#include "formats/model_folder.h"
#include "os/atomic.h"
#include "os/file.h"
#include "os/message.h"

#define STATE_FILE "state.json"
#define FORMAT_NAME "ringspan checkpoint"

#define CHECKSUMS_FILE "checksums.json"
#define HEX(value) FORMAT(17, "%016" PRIx64, value)

enum { VERSION = 1, SUM_TEXT = 9 };

/* The keys are those of format version 1. */
static const struct {
    const char *name;
    size_t field;
} POSITION_FIELDS[] = {
    {"pass", offsetof(data_position, epoch)},
    {"family", offsetof(data_position, group)},
    {"member", offsetof(data_position, member)},
    {"tokens", offsetof(data_position, tokens)},
};

/* Names */

rsp_status checkpoint_path(char path[PATH_MAX], const char *out, int64_t step) {
    return path_format(path, "%s/step-%08" PRId64, PATH_IN(out, CHECKPOINTS_FOLDER), step);
}

static int newest_first(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

static rsp_status note_step(void *steps, const char *path, const char *name) {
    (void)path;
    int64_t step = string_starts_with(name, "step-") ? strtoll(name + strlen("step-"), NULL, 10) : 0;
    return step > 0 && strcmp(name, FORMAT(32, "step-%08" PRId64, step)) == 0
               ? RSP_PUSH(*(int64_list *)steps, step)
               : RSP_OK;
}

static rsp_status list_steps(const char *out, int64_list *steps) {
    const char *folder = PATH_IN(out, CHECKPOINTS_FOLDER);
    if (path_exists(folder)) RSP_TRY(folder_visit(folder, note_step, steps));
    if (steps->items) qsort(steps->items, (size_t)steps->count, sizeof *steps->items, newest_first);
    return RSP_OK;
}

/* Checksums reveal damage, and tell the run's own files from those that a user added or edited. */

/* zlib's CRC-32, in hexadecimal. */
static rsp_status checksum_of(const char *path, char text[SUM_TEXT]) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return FILE_FAIL("open", path);
    unsigned char bytes[1 << 16];
    uLong sum = 0;
    for (size_t count; (count = fread(bytes, 1, sizeof bytes, stream)) > 0;)
        sum = crc32(sum, bytes, (unsigned)count);
    rsp_status status = ferror(stream) ? FILE_FAIL("read", path) : RSP_OK;
    fclose(stream);
    snprintf(text, SUM_TEXT, "%08" PRIx32, (uint32_t)sum);
    return status;
}

typedef struct listing {
    const char *root;
    json *sums;
} listing;

static rsp_status add_checksum(void *context, const char *path, const char *name) {
    (void)name;
    const listing *to = context;
    char text[SUM_TEXT];
    if (path_is_folder(path)) return folder_visit(path, add_checksum, context);
    RSP_TRY(checksum_of(path, text));
    return json_set(to->sums, path + strlen(to->root) + 1, json_new_string(text));
}

static rsp_status checksums_write(const char *folder) {
    json *sums = json_new(JSON_OBJECT);
    rsp_status status = folder_visit(folder, add_checksum, &(listing){folder, sums});
    if (status == RSP_OK) status = json_write_file(PATH_IN(folder, CHECKSUMS_FILE), sums);
    json_free(sums);
    return status;
}

static rsp_status check_file(const char *folder, const char *name, json *sum, bool reads) {
    char text[SUM_TEXT];
    bool is_template = string_starts_with(name, TEMPLATES_FOLDER "/");
    if (!path_is_plain_name(is_template ? name + strlen(TEMPLATES_FOLDER "/") : name))
        return RSP_FAIL(RSP_INVALID, CHECKSUMS_FILE " lists %.80s", name);
    if (!reads) return RSP_OK;
    RSP_TRY(checksum_of(PATH_IN(folder, name), text));
    return json_is_text(sum, text) ? RSP_OK : RSP_FAIL(RSP_INVALID, "%s does not match its checksum", name);
}

/* Tensor files need only exist: nobody edits them in place, and they are too large to read again. */
static bool is_as_written(const char *folder, const char *name, json *sum) {
    return check_file(folder, name, sum, !string_ends_with(name, ".safetensors")) == RSP_OK &&
           folder_has(folder, name);
}

/* Also counts hidden files, and those in the folder of chat templates. */
static int64_t count_files(const char *folder) {
    DIR *entries = opendir(folder);
    int64_t count = 0;
    for (const struct dirent *entry; entries && (entry = readdir(entries));)
        count += strcmp(entry->d_name, TEMPLATES_FOLDER) == 0 ? count_files(PATH_IN(folder, TEMPLATES_FOLDER))
                                                              : path_is_plain_name(entry->d_name);
    if (entries) closedir(entries);
    return count;
}

/* Writing */

static rsp_status add_source(json *list, const source *from, const data_position *at) {
    RSP_TRY(json_append(list, json_new(JSON_OBJECT)));
    json *entry = json_at(list, json_length(list) - 1);
    RSP_TRY(json_set(entry, "fingerprint", json_new_string(HEX(from->data->fingerprint))));
    for (int64_t i = 0; i < RSP_COUNT(POSITION_FIELDS); i++) {
        const int64_t *value = (const void *)((const char *)at + POSITION_FIELDS[i].field);
        RSP_TRY(json_set(entry, POSITION_FIELDS[i].name, json_new_integer(*value)));
    }
    return RSP_OK;
}

static rsp_status fill_state(json *state, int64_t step, json *settings, const dataset *data,
                             const data_position *positions) {
    RSP_TRY(json_set(state, "format", json_new_string(FORMAT_NAME)));
    RSP_TRY(json_set(state, "version", json_new_integer(VERSION)));
    RSP_TRY(json_set(state, "step", json_new_integer(step)));
    RSP_TRY(json_set(state, "sources", json_new(JSON_ARRAY)));
    for (int64_t i = 0; i < data->sources.count; i++)
        RSP_TRY(add_source(json_get(state, "sources"), &data->sources.items[i], &positions[i]));
    return json_set(state, "settings", json_retain(settings));
}

rsp_status checkpoint_seal(const char *folder, int64_t step, json *settings, uint64_t origin,
                           const dataset *data, const data_position *positions) {
    json *state = json_new(JSON_OBJECT);
    rsp_status status = fill_state(state, step, settings, data, positions);
    if (status == RSP_OK) status = json_set(state, "origin", json_new_string(HEX(origin)));
    if (status == RSP_OK) status = json_write_file(PATH_IN(folder, STATE_FILE), state);
    if (status == RSP_OK) status = checksums_write(folder);
    json_free(state);
    return status;
}

/* Reading. A damaged checkpoint gives RSP_INVALID; any other failure does not mean that it is damaged. */

static rsp_status read_json(const char *folder, const char *name, json **root) {
    rsp_status status = json_read_file(PATH_IN(folder, name), root);
    return status == RSP_UNSUPPORTED ? RSP_INVALID : status;
}

/* Checks only the files that a resume reads. The user may edit the tokenizer's files. */
static rsp_status check_sums(const char *folder, json *sums) {
    static const char *const NEEDED[] = {STATE_FILE,   CONFIG_FILE,        METRICS_FILE,
                                         WEIGHTS_FILE, FIRST_MOMENTS_FILE, SECOND_MOMENTS_FILE};
    for (int64_t i = 0; i < RSP_COUNT(NEEDED); i++) {
        if (!json_get(sums, NEEDED[i])) return RSP_FAIL(RSP_INVALID, CHECKSUMS_FILE " lacks %s", NEEDED[i]);
        RSP_TRY(check_file(folder, NEEDED[i], json_get(sums, NEEDED[i]), true));
    }
    return RSP_OK;
}

/* Fills in the settings that early versions had no flags for. */
static rsp_status complete_settings(json *settings) {
    static const char *const SWITCHES[] = {"no-dropout", "no-adapter", "tokenizer-json-only"};
    if (json_get(settings, "conventions")) return RSP_OK;
    for (int64_t i = 0; i < RSP_COUNT(SWITCHES); i++)
        RSP_TRY(json_set(settings, SWITCHES[i], json_new_boolean(true)));
    return json_set(settings, "conventions", json_new_integer(1));
}

static rsp_status open_checkpoint(checkpoint *c, int64_t step) {
    json *sums;
    RSP_TRY(read_json(c->folder, CHECKSUMS_FILE, &sums));
    rsp_status status = check_sums(c->folder, sums);
    json_free(sums);
    RSP_TRY(status);
    RSP_TRY(read_json(c->folder, STATE_FILE, &c->state));
    int64_t version = json_integer_or(json_get(c->state, "version"), 0);
    c->settings = json_get(c->state, "settings");
    if (!json_is_text(json_get(c->state, "format"), FORMAT_NAME) || version != VERSION)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "%s has format version %" PRId64 ", and this ringspan reads %d; use a newer one",
                        c->folder, version, VERSION);
    if (json_integer_or(json_get(c->state, "step"), 0) != step || !json_is_object(c->settings))
        return RSP_FAIL(RSP_INVALID, STATE_FILE " is not that of step %" PRId64, step);
    c->step = step;
    return complete_settings(c->settings);
}

static rsp_status open_newest(const char *out, const int64_list *steps, checkpoint *found) {
    for (int64_t i = 0; i < steps->count; i++) {
        RSP_TRY(checkpoint_path(found->folder, out, steps->items[i]));
        rsp_status status = open_checkpoint(found, steps->items[i]);
        if (status != RSP_INVALID) return status;
        message_print("warning: %s is damaged, and is skipped: %s", found->folder, rsp_last_error());
        checkpoint_free(found);
    }
    if (steps->count == 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "every checkpoint in %s is damaged; restore one, or remove them to start again", out);
}

rsp_status checkpoint_find(const char *out, checkpoint *found) {
    int64_list steps = {0};
    *found = (checkpoint){0};
    rsp_status status = list_steps(out, &steps);
    if (status == RSP_OK) status = open_newest(out, &steps, found);
    free(steps.items);
    return status;
}

void checkpoint_free(checkpoint *found) {
    json_free(found->state);
    found->state = found->settings = NULL;
}

bool checkpoint_comes_from(const checkpoint *found, uint64_t origin) {
    return json_is_text(json_get(found->state, "origin"), HEX(origin));
}

rsp_status checkpoint_positions(const checkpoint *found, const dataset *data, data_position *positions) {
    json *sources = json_get(found->state, "sources");
    for (int64_t i = 0; i < data->sources.count; i++) {
        const source *from = &data->sources.items[i];
        json *entry = json_at(sources, i);
        data_position at = {0};
        if (json_length(sources) != data->sources.count ||
            !json_is_text(json_get(entry, "fingerprint"), HEX(from->data->fingerprint)))
            return RSP_FAIL(
                RSP_INVALID,
                "the data is not what %s was trained on; give the same, or start a new run with that "
                "folder as --model",
                found->folder);
        for (int64_t j = 0; j < RSP_COUNT(POSITION_FIELDS); j++)
            RSP_TRY(json_read_integer(entry, POSITION_FIELDS[j].name, 0, INT64_MAX / 2,
                                      (void *)((char *)&at + POSITION_FIELDS[j].field)));
        if (at.group >= from->group_count)
            return RSP_FAIL(RSP_INVALID, "%s has a position past the data's end", found->folder);
        if (positions) positions[i] = at;
    }
    return RSP_OK;
}

/* Tidying */

static rsp_status set_aside(const char *out, int64_t step, const char *ending, char aside[PATH_MAX]) {
    char folder[PATH_MAX];
    RSP_TRY(checkpoint_path(folder, out, step));
    return path_set_aside(folder, PATH("%s.%s", folder, ending), aside);
}

rsp_status checkpoints_set_aside(const char *out, int64_t step) {
    int64_list steps = {0};
    rsp_status status = list_steps(out, &steps);
    for (int64_t i = 0; status == RSP_OK && i < steps.count && steps.items[i] > step; i++)
        status = set_aside(out, steps.items[i], "damaged", (char[PATH_MAX]){0});
    free(steps.items);
    return status;
}

/* The folder is renamed first, so that nobody finds a checkpoint with only some of its files. */
static rsp_status remove_own_files(const char *out, int64_t step, const char *folder, json *sums) {
    char kept[PATH_MAX];
    int64_t own_files = 1; /* the checksums */
    JSON_EACH (sums, sum) own_files += is_as_written(folder, sum.key, sum.value);
    if (own_files == count_files(folder)) return path_remove_atomically(folder);
    RSP_TRY(set_aside(out, step, "kept", kept));
    JSON_EACH (sums, sum)
        if (is_as_written(kept, sum.key, sum.value)) path_remove(PATH_IN(kept, sum.key));
    path_remove(PATH_IN(kept, CHECKSUMS_FILE));
    message_print("note: %s is removed, but for the files that were added or edited; they are in %s", folder,
                  kept);
    return RSP_OK;
}

rsp_status checkpoint_remove(const char *out, int64_t step) {
    char folder[PATH_MAX], kept[PATH_MAX];
    json *sums = NULL;
    RSP_TRY(checkpoint_path(folder, out, step));
    if (!path_exists(folder)) return RSP_OK;
    rsp_status status = read_json(folder, CHECKSUMS_FILE, &sums);
    if (status == RSP_INVALID) return set_aside(out, step, "damaged", kept);
    if (status == RSP_OK) status = remove_own_files(out, step, folder, sums);
    json_free(sums);
    return status;
}

rsp_status checkpoints_prune(const char *out, int64_t kept) {
    int64_list steps = {0};
    rsp_status status = list_steps(out, &steps);
    for (int64_t i = kept; status == RSP_OK && steps.items && i < steps.count; i++)
        status = checkpoint_remove(out, steps.items[i]);
    free(steps.items);
    return status;
}
