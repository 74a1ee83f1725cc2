/* Checks that a run can write to --out, decides where --resume goes on, and rewinds the folder to there. */
#include "checkpoint/run_folder.h"

#include <unistd.h>

#include "formats/model_folder.h"
#include "options/options.h"
#include "os/atomic.h"
#include "os/message.h"

static const char *const OWN_NAMES[] = {METRICS_FILE, MODEL_FOLDER, SETTINGS_FILE, CHECKPOINTS_FOLDER};
enum { OWN = RSP_COUNT(OWN_NAMES), OUTPUTS = OWN + 2 };

rsp_status run_folder_claim(run_folder *folder) {
    if (folder->is_locked) return RSP_OK;
    RSP_TRY(folder_make(folder->given->out));
    rsp_status status = folder_lock(folder->given->out, &folder->lock);
    folder->is_locked = folder->lock >= 0;
    return status;
}

void run_folder_free(run_folder *folder) {
    if (folder->is_locked) close(folder->lock);
    checkpoint_free(&folder->start);
    side_files_free(&folder->side_files);
    json_free(folder->settings);
}

/* Paths */

static bool holds(const char *outer, const char *inner) {
    size_t length = strlen(outer);
    return strncmp(outer, inner, length) == 0 && (inner[length] == '\0' || inner[length] == '/');
}

static bool lies_in(const char *path, const char *folder) {
    char inner[PATH_MAX], outer[PATH_MAX];
    return realpath(path, inner) && realpath(folder, outer) && holds(outer, inner);
}

/* Refuses a run folder that is also a data folder, since a restart would read the run's own files as data. A
 * subfolder of the data is fine, because reading skips it. */
static rsp_status check_is_no_data(const value_list *data, const char *out) {
    for (int64_t i = 0; i < data->count; i++)
        if (lies_in(out, data->texts[i]) && lies_in(data->texts[i], out))
            return RSP_FAIL(RSP_INVALID,
                            "--out %s is the data folder, so the run could not resume; give a subfolder",
                            out);
    return RSP_OK;
}

static bool is_a_run(const char *out) {
    return folder_has(out, SETTINGS_FILE) || folder_has(out, CHECKPOINTS_FOLDER);
}

static rsp_status resolve_output(const options *given, const char *path, bool is_own,
                                 char resolved[PATH_MAX]) {
    if (!is_own || !is_a_run(given->out) || !path_exists(path)) return path_check_new(path, resolved);
    if (given->resume) return realpath(path, resolved) ? RSP_OK : FILE_FAIL("find", path);
    return RSP_FAIL(RSP_INVALID,
                    "%s exists and will not be overwritten; go on with --resume, or choose another --out",
                    path);
}

/* A restarted run writes its trace beside the earlier ones. So does a run that repeats another's settings,
 * unless that trace lay in the other run's folder: then it moves with --out. */
static rsp_status name_output(const options *given, const char *wanted, char path[PATH_MAX]) {
    char moved[PATH_MAX + 1], inner[PATH_MAX], outer[PATH_MAX];
    if (!wanted) return RSP_OK;
    if (given->config_out && realpath(wanted, inner) && realpath(given->config_out, outer) &&
        holds(outer, inner))
        wanted = format_into(moved, sizeof moved, "%s%s", given->out, inner + strlen(outer));
    return given->resume || given->config ? path_choose_unused(path, wanted)
                                          : path_format(path, "%s", wanted);
}

rsp_status run_folder_check(run_folder *folder) {
    const options *given = folder->given;
    char own[OWN][PATH_MAX + 1], resolved[OUTPUTS][PATH_MAX];
    const char *paths[OUTPUTS] = {[OWN] = folder->trace, folder->gradients};
    folder->had_settings = folder_has(given->out, SETTINGS_FILE);
    RSP_TRY(name_output(given, given->trace, folder->trace));
    RSP_TRY(name_output(given, given->save_gradients, folder->gradients));
    for (int i = 0; i < OWN; paths[i] = own[i], i++) path_join(own[i], given->out, OWN_NAMES[i]);
    for (int i = 0; i < OUTPUTS; i++) {
        if (!paths[i][0]) continue;
        RSP_TRY(resolve_output(given, paths[i], i < OWN, resolved[i]));
        for (int j = 0; j < i; j++)
            if (paths[j][0] && (holds(resolved[i], resolved[j]) || holds(resolved[j], resolved[i])))
                return RSP_FAIL(RSP_INVALID, "%s would be in the way of %s; choose another name", paths[i],
                                paths[j]);
    }
    RSP_TRY(check_is_no_data(&given->sources, given->out));
    RSP_TRY(check_is_no_data(&given->eval_data, given->out));
    if (path_exists(given->out) && !given->dry_run) RSP_TRY(run_folder_claim(folder));
    return given->resume ? checkpoint_find(given->out, &folder->start) : RSP_OK;
}

/* Resuming */

static rsp_status compare_model(const checkpoint *start, const model_config *now) {
    json *root;
    model_config before;
    const char *path = PATH_IN(start->folder, CONFIG_FILE);
    RSP_TRY(json_read_file(path, &root));
    rsp_status status = config_read(root, path, &before);
    json_free(root);
    if (status != RSP_OK || config_hash(&before) == config_hash(now)) return status;
    return RSP_FAIL(RSP_INVALID, "--model is not the one that %s describes", path);
}

static rsp_status compare_with_checkpoint(const run_folder *folder, const options *given) {
    const checkpoint *start = &folder->start;
    if (settings_compare(given, start->settings, start->folder) != RSP_OK)
        return RSP_FAIL(RSP_INVALID, "%s; give the same, or start a new run with that folder as --model",
                        rsp_last_error());
    RSP_TRY(compare_model(start, &folder->model->config));
    if (!checkpoint_comes_from(start, folder->model->fingerprint) &&
        !lies_in(folder->model->folder, given->out))
        return RSP_FAIL(RSP_INVALID,
                        "--model has other weights than those that %s started from; give the same, or choose "
                        "another --out",
                        given->out);
    return checkpoint_positions(start, folder->data, NULL);
}

/* Without a checkpoint there are no fingerprints, so the inputs are compared by their paths. */
static rsp_status compare_with_settings(const options *given, json *settings) {
    static const char *const INPUTS[] = {"model", "data"};
    json *before;
    const char *path = PATH_IN(given->out, SETTINGS_FILE);
    RSP_TRY(json_read_file(path, &before));
    rsp_status status = settings_compare(given, before, path);
    for (int64_t i = 0; status == RSP_OK && i < RSP_COUNT(INPUTS); i++)
        if (!json_equal(json_get(before, INPUTS[i]), json_get(settings, INPUTS[i])))
            status = RSP_FAIL(RSP_INVALID, "--%s is not the one in %s", INPUTS[i], path);
    json_free(before);
    return status == RSP_OK
               ? RSP_OK
               : RSP_FAIL(status, "%s; give the same, or choose another --out", rsp_last_error());
}

/* The step is 0 if the folder has no model. A model that this run did not write must not be replaced. */
static rsp_status find_model_step(const char *out, int64_t *step, rsp_type *type) {
    safetensors_file file;
    *step = 0;
    if (!folder_has(out, MODEL_FOLDER)) return RSP_OK;
    rsp_status status = safetensors_open(PATH_IN(out, MODEL_FOLDER "/" WEIGHTS_FILE), &file);
    if (status == RSP_OK && file.tensors.count > 0)
        *step = safetensors_step(&file), *type = file.tensors.items[file.tensors.count - 1].type;
    safetensors_close(&file);
    if (*step > 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s/" MODEL_FOLDER " is damaged or not this run's; move it away", out);
}

static void tell_start(const run_folder *folder, const options *given) {
    int64_t steps = given->optimizer.steps;
    int64_t steps_before = json_integer_or(json_get(folder->start.settings, "steps"), steps);
    if (folder->is_finished)
        message_print("%s is finished, with all %" PRId64 " steps done; nothing is saved or evaluated again",
                      given->out, steps);
    else if (folder->start.step == 0)
        message_print("%s has no checkpoint yet, so the run starts from the beginning", given->out);
    else
        message_print("resuming from %s", folder->start.folder);
    if (steps != steps_before && given->optimizer.schedule != SCHEDULE_CONSTANT)
        message_print("note: the schedule now ends after %" PRId64 " steps, not %" PRId64
                      ", so the rate jumps",
                      steps, steps_before);
}

/* A saved model's type is that of its narrowest tensor, which comes last in the files that we write. */
static rsp_type wanted_type(const options *given, const parameters *all) {
    if (given->save_type > 0) return (rsp_type)(given->save_type - 1);
    for (int64_t i = all->tensors.count - 1; i >= 0; i--)
        if (all->tensors.items[i].stored_type != RSP_F32) return all->tensors.items[i].stored_type;
    return RSP_F32;
}

static rsp_status plan_conversion(run_folder *folder, const options *given, rsp_type type) {
    folder->is_finished = false;
    folder->only_converts = folder->start.step < given->optimizer.steps;
    if (folder->only_converts && type != RSP_F32)
        return RSP_FAIL(RSP_INVALID,
                        "%s is finished and saved in 16 bits, and no checkpoint has its weights whole; leave "
                        "--save-type out, or train again with another --out",
                        given->out);
    message_print("%s is finished, so only the type of its model changes", given->out);
    return RSP_OK;
}

rsp_status run_folder_examine(run_folder *folder) {
    const options *given = folder->given;
    int64_t model_step;
    rsp_type type = RSP_F32;
    if (folder->start.step > 0)
        RSP_TRY(compare_with_checkpoint(folder, given));
    else if (folder_has(given->out, SETTINGS_FILE) || folder_has(given->out, METRICS_FILE) ||
             folder_has(given->out, MODEL_FOLDER))
        RSP_TRY(compare_with_settings(given, folder->settings));
    RSP_TRY(find_model_step(given->out, &model_step, &type));
    int64_t done = rsp_max(folder->start.step, model_step);
    if (done > given->optimizer.steps)
        return RSP_FAIL(RSP_INVALID,
                        "--steps is %" PRId64 ", but %s has done %" PRId64 "; --steps counts from the start",
                        given->optimizer.steps, given->out, done);
    folder->is_finished = model_step == given->optimizer.steps;
    if (folder->is_finished && options_have(given, "--save-type") &&
        type != wanted_type(given, &folder->model->parameters))
        return plan_conversion(folder, given, type);
    tell_start(folder, given);
    return RSP_OK;
}

/* Rewinding */

static rsp_status write_settings(const run_folder *folder) {
    char temporary[PATH_MAX];
    const char *path = PATH_IN(folder->given->out, SETTINGS_FILE);
    RSP_TRY(path_temporary(temporary, path));
    RSP_TRY(json_write_file(temporary, folder->settings));
    return path_replace(path, temporary);
}

static rsp_status keep_earlier(const char *out, const char *name) {
    char aside[PATH_MAX];
    if (!folder_has(out, name)) return RSP_OK;
    RSP_TRY(path_set_aside(PATH_IN(out, name), PATH_IN(out, PATH("earlier-%s", name)), aside));
    message_print("note: %s of the shorter run is now %s", name, aside);
    return RSP_OK;
}

static rsp_status rewind_metrics(const char *out, const checkpoint *start) {
    char temporary[PATH_MAX];
    const char *metrics = PATH_IN(out, METRICS_FILE);
    RSP_TRY(path_temporary(temporary, metrics));
    RSP_TRY(start->step > 0 ? file_copy(temporary, PATH_IN(start->folder, METRICS_FILE))
                            : file_write(temporary, span_of_string("")));
    return path_replace(metrics, temporary);
}

rsp_status run_folder_remove_temporaries(const char *out) {
    static const struct {
        const char *folder, *name;
    } WRITTEN[] = {{".", SETTINGS_FILE},         {".", METRICS_FILE},
                   {".", MODEL_FOLDER},          {".", "earlier-" MODEL_FOLDER "*"},
                   {MODEL_FOLDER, MODEL_FOLDER}, {CHECKPOINTS_FOLDER, "step-*"}};
    for (int64_t i = 0; i < RSP_COUNT(WRITTEN); i++)
        RSP_TRY(folder_remove_temporaries(PATH_IN(out, WRITTEN[i].folder), WRITTEN[i].name));
    return RSP_OK;
}

/* The settings are written first, since they tell a restart that the folder belongs to a run. */
rsp_status run_folder_rewind(const run_folder *folder) {
    const char *out = folder->given->out;
    if (folder->given->resume) RSP_TRY(run_folder_remove_temporaries(out));
    RSP_TRY(write_settings(folder));
    if (!folder->given->resume || folder->only_converts) return RSP_OK;
    RSP_TRY(checkpoints_set_aside(out, folder->start.step));
    /* A run that finished without a checkpoint can only be trained again, and its results are kept. The model
     * moves last, since it tells a restart that there is something to keep. */
    if (folder->start.step == 0 && folder_has(out, MODEL_FOLDER)) {
        RSP_TRY(keep_earlier(out, METRICS_FILE));
        RSP_TRY(keep_earlier(out, MODEL_FOLDER));
    }
    return rewind_metrics(out, &folder->start);
}
