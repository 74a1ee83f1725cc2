#include "train/checkpoint_folder.h"

#include "io/durable.h"
#include "io/file.h"
#include "io/message.h"
#include "io/model_files.h"
#include "model/settings.h"
#include "train/checksums.h"

#define STATE_FILE "state.json"
#define FORMAT_NAME "ringspan checkpoint"

enum { VERSION = 1, HEX_TEXT = 17 };

static const struct {
    const char *name;
    size_t field;
} POSITION_FIELDS[] = {
    {"pass", offsetof(data_position, pass)},
    {"family", offsetof(data_position, family)},
    {"member", offsetof(data_position, member)},
    {"tokens", offsetof(data_position, tokens)},
};

static const char *as_hex(uint64_t value, char text[HEX_TEXT]) {
    snprintf(text, HEX_TEXT, "%016" PRIx64, value);
    return text;
}

static const char *fingerprint_of(const source *from, char text[HEX_TEXT]) {
    return as_hex(corpus_fingerprint(from->data), text);
}

/* Names */

typedef RSP_LIST(int64_t) step_list;

rsp_status checkpoint_path(char path[PATH_MAX], const char *out, int64_t step) {
    char name[64];
    snprintf(name, sizeof name, CHECKPOINTS_FOLDER "/step-%08" PRId64, step);
    return path_join(path, out, name);
}

static int newest_first(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

static rsp_status note_step(void *steps, const char *folder, const char *name) {
    (void)folder;
    char canonical[32];
    int64_t step = strncmp(name, "step-", 5) == 0 ? strtoll(name + 5, NULL, 10) : 0;
    snprintf(canonical, sizeof canonical, "step-%08" PRId64, step);
    return step > 0 && strcmp(name, canonical) == 0 ? RSP_PUSH(*(step_list *)steps, step) : RSP_OK;
}

static rsp_status list_steps(const char *out, step_list *steps) {
    char folder[PATH_MAX];
    RSP_TRY(path_join(folder, out, CHECKPOINTS_FOLDER));
    if (path_exists(folder)) RSP_TRY(folder_visit(folder, note_step, steps));
    if (steps->items) qsort(steps->items, (size_t)steps->count, sizeof *steps->items, newest_first);
    return RSP_OK;
}

/* Writing */

static rsp_status add_source(json *list, const source *from, const data_position *at) {
    char text[HEX_TEXT];
    RSP_TRY(json_append(list, json_new(JSON_OBJECT)));
    json *entry = json_at(list, json_length(list) - 1);
    RSP_TRY(json_set(entry, "fingerprint", json_new_string(fingerprint_of(from, text))));
    for (int64_t i = 0; i < RSP_COUNT(POSITION_FIELDS); i++) {
        const int64_t *value = (const void *)((const char *)at + POSITION_FIELDS[i].field);
        RSP_TRY(json_set(entry, POSITION_FIELDS[i].name, json_new_integer(*value)));
    }
    return RSP_OK;
}

static rsp_status fill_state(json *state, int64_t step, json *settings, const inventory *data,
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
                           const inventory *data, const data_position *positions) {
    char path[PATH_MAX], text[HEX_TEXT];
    json *state = json_new(JSON_OBJECT);
    rsp_status status;
    RSP_TRY_OR_DONE(fill_state(state, step, settings, data, positions));
    RSP_TRY_OR_DONE(json_set(state, "origin", json_new_string(as_hex(origin, text))));
    RSP_TRY_OR_DONE(path_join(path, folder, STATE_FILE));
    RSP_TRY_OR_DONE(json_write_file(path, state));
    status = checksums_write(folder);
done:
    json_free(state);
    return status;
}

/* Reading. Damage is RSP_INVALID; other failures say nothing against the checkpoint. */

static rsp_status read_json(const char *folder, const char *name, json **root) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, folder, name));
    rsp_status status = json_read_file(path, root);
    return status == RSP_UNSUPPORTED ? RSP_INVALID : status;
}

/* Only what a resume reads. The tokenizer's files are the user's to edit. */
static rsp_status check_sums(const char *folder, json *sums) {
    static const char *const NEEDED[] = {STATE_FILE,   CONFIG_FILE,        METRICS_FILE,
                                         WEIGHTS_FILE, FIRST_MOMENTS_FILE, SECOND_MOMENTS_FILE};
    for (int64_t i = 0; i < RSP_COUNT(NEEDED); i++) RSP_TRY(checksums_check(folder, sums, NEEDED[i]));
    return RSP_OK;
}

/* The earliest runs had no flags for what they did. */
static rsp_status complete_settings(json *settings) {
    static const char *const SWITCHES[] = {"no-dropout", "no-adapter", "tokenizer-json-only"};
    if (json_get(settings, "conventions")) return RSP_OK;
    for (int64_t i = 0; i < RSP_COUNT(SWITCHES); i++)
        RSP_TRY(json_set(settings, SWITCHES[i], json_new_boolean(true)));
    return json_set(settings, "conventions", json_new_integer(1));
}

static rsp_status open_checkpoint(checkpoint *c, int64_t step) {
    int64_t version = 0, own_step = 0;
    json *sums;
    RSP_TRY(read_json(c->folder, CHECKSUMS_FILE, &sums));
    rsp_status status = check_sums(c->folder, sums);
    json_free(sums);
    RSP_TRY(status);
    RSP_TRY(read_json(c->folder, STATE_FILE, &c->state));
    json_as_integer(json_get(c->state, "version"), &version);
    json_as_integer(json_get(c->state, "step"), &own_step);
    c->settings = json_get(c->state, "settings");
    if (!json_is_text(json_get(c->state, "format"), FORMAT_NAME) || version != VERSION)
        return RSP_FAIL(RSP_UNSUPPORTED,
                        "%s has format version %" PRId64 ", and this ringspan reads %d; use a newer one",
                        c->folder, version, VERSION);
    if (own_step != step || !json_is_object(c->settings))
        return RSP_FAIL(RSP_INVALID, STATE_FILE " is not that of step %" PRId64, step);
    c->step = step;
    return complete_settings(c->settings);
}

static rsp_status open_newest(const char *out, const step_list *steps, checkpoint *found) {
    for (int64_t i = 0; i < steps->count; i++) {
        RSP_TRY(checkpoint_path(found->folder, out, steps->items[i]));
        rsp_status status = open_checkpoint(found, steps->items[i]);
        if (status != RSP_INVALID) return status;
        message_print("warning: %s is damaged, and is passed over: %s", found->folder, rsp_last_error());
        checkpoint_free(found);
    }
    if (steps->count == 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "every checkpoint in %s is damaged; restore one, or remove them to start again", out);
}

rsp_status checkpoint_find(const char *out, checkpoint *found) {
    step_list steps = {0};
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
    char text[HEX_TEXT];
    return json_is_text(json_get(found->state, "origin"), as_hex(origin, text));
}

rsp_status checkpoint_positions(const checkpoint *found, const inventory *data, data_position *positions) {
    json *sources = json_get(found->state, "sources");
    for (int64_t i = 0; i < data->sources.count; i++) {
        char text[HEX_TEXT];
        const source *from = &data->sources.items[i];
        json *entry = json_at(sources, i);
        data_position at = {0};
        if (json_length(sources) != data->sources.count ||
            !json_is_text(json_get(entry, "fingerprint"), fingerprint_of(from, text)))
            return RSP_FAIL(
                RSP_INVALID,
                "the data is not what %s was trained on; give the same, or start a new run with that "
                "folder as --model",
                found->folder);
        for (int64_t j = 0; j < RSP_COUNT(POSITION_FIELDS); j++)
            RSP_TRY(setting_integer(entry, POSITION_FIELDS[j].name, 0, INT64_MAX / 2,
                                    (void *)((char *)&at + POSITION_FIELDS[j].field)));
        if (at.family >= from->family_count)
            return RSP_FAIL(RSP_INVALID, "%s has a position past the data's end", found->folder);
        if (positions) positions[i] = at;
    }
    return RSP_OK;
}

/* Tidying */

static rsp_status set_aside(const char *out, int64_t step, const char *ending, char aside[PATH_MAX]) {
    char folder[PATH_MAX], wanted[PATH_MAX];
    RSP_TRY(checkpoint_path(folder, out, step));
    RSP_TRY(path_format(wanted, "%s.%s", folder, ending));
    RSP_TRY(path_choose_unused(aside, wanted));
    return rename(folder, aside) == 0 ? RSP_OK : FILE_FAIL("rename", folder);
}

rsp_status checkpoints_set_aside(const char *out, int64_t step) {
    step_list steps = {0};
    rsp_status status = list_steps(out, &steps);
    for (int64_t i = 0; status == RSP_OK && i < steps.count && steps.items[i] > step; i++)
        status = set_aside(out, steps.items[i], "damaged", (char[PATH_MAX]){0});
    free(steps.items);
    return status;
}

/* The folder loses its name first, so that it is never found with a part of its files. */
static rsp_status remove_own_files(const char *out, int64_t step, const char *folder, json *sums) {
    char kept[PATH_MAX];
    if (checksums_cover(folder, sums)) return path_withdraw(folder);
    RSP_TRY(set_aside(out, step, "kept", kept));
    checksums_remove_covered(kept, sums);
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
    step_list steps = {0};
    rsp_status status = list_steps(out, &steps);
    for (int64_t i = kept; status == RSP_OK && steps.items && i < steps.count; i++)
        status = checkpoint_remove(out, steps.items[i]);
    free(steps.items);
    return status;
}
