#include "cli/run_folder.h"

#include <unistd.h>

#include "cli/settings.h"
#include "io/durable.h"
#include "io/message.h"
#include "io/model_files.h"

static const char *const OWN_NAMES[] = {METRICS_FILE, MODEL_FOLDER, SETTINGS_FILE, CHECKPOINTS_FOLDER};
enum { OWN = RSP_COUNT(OWN_NAMES), OUTPUTS = OWN + 2 };

static bool has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_join(path, folder, name) == RSP_OK && path_exists(path);
}

rsp_status run_folder_claim(run_folder *folder, const options *given) {
    if (folder->is_locked) return RSP_OK;
    RSP_TRY(folder_make(given->out));
    rsp_status status = folder_lock(given->out, &folder->lock);
    folder->is_locked = folder->lock >= 0;
    return status;
}

void run_folder_free(run_folder *folder) {
    if (folder->is_locked) close(folder->lock);
    checkpoint_free(&folder->start);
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

/* At a restart, the run's own files would be read as data. A subfolder is passed over. */
static rsp_status check_is_no_data(const value_list *data, const char *out) {
    for (int64_t i = 0; i < data->count; i++)
        if (lies_in(out, data->texts[i]) && lies_in(data->texts[i], out))
            return RSP_FAIL(RSP_INVALID,
                            "--out %s is the data folder, so the run could not resume; give a subfolder",
                            out);
    return RSP_OK;
}

static bool is_a_run(const char *out) { return has(out, SETTINGS_FILE) || has(out, CHECKPOINTS_FOLDER); }

static rsp_status resolve_output(const options *given, const char *path, bool is_own,
                                 char resolved[PATH_MAX]) {
    if (!is_own || !is_a_run(given->out) || !path_exists(path)) return path_check_new(path, resolved);
    if (given->resume) return realpath(path, resolved) ? RSP_OK : FILE_FAIL("find", path);
    return RSP_FAIL(RSP_INVALID,
                    "%s exists and will not be overwritten; go on with --resume, or choose another --out",
                    path);
}

/* A restart's trace stands beside the earlier ones. So does that of a run that repeats another's settings,
 * unless it lay in that run's folder: then it moves with --out. */
static rsp_status name_output(const options *given, const char *wanted, char path[PATH_MAX]) {
    char moved[PATH_MAX], inner[PATH_MAX], outer[PATH_MAX];
    if (!wanted) return RSP_OK;
    if (given->config_out && realpath(wanted, inner) && realpath(given->config_out, outer) &&
        holds(outer, inner)) {
        RSP_TRY(path_format(moved, "%s%s", given->out, inner + strlen(outer)));
        wanted = moved;
    }
    return given->resume || given->config ? path_choose_unused(path, wanted)
                                          : path_format(path, "%s", wanted);
}

rsp_status run_folder_check(run_folder *folder, const options *given) {
    char own[OWN][PATH_MAX], resolved[OUTPUTS][PATH_MAX];
    const char *paths[OUTPUTS] = {[OWN] = folder->trace, folder->gradients};
    folder->had_settings = has(given->out, SETTINGS_FILE);
    RSP_TRY(name_output(given, given->trace, folder->trace));
    RSP_TRY(name_output(given, given->save_gradients, folder->gradients));
    for (int i = 0; i < OWN; paths[i] = own[i], i++) RSP_TRY(path_join(own[i], given->out, OWN_NAMES[i]));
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
    if (path_exists(given->out) && !given->dry_run) RSP_TRY(run_folder_claim(folder, given));
    return given->resume ? checkpoint_find(given->out, &folder->start) : RSP_OK;
}

/* Resuming */

static rsp_status compare_model(const checkpoint *start, const model_config *now) {
    char path[PATH_MAX];
    json *root;
    model_config before;
    RSP_TRY(path_join(path, start->folder, CONFIG_FILE));
    RSP_TRY(json_read_file(path, &root));
    rsp_status status = config_read(root, path, &before);
    json_free(root);
    if (status != RSP_OK || config_hash(&before) == config_hash(now)) return status;
    return RSP_FAIL(RSP_INVALID, "--model is not the one that %s describes", path);
}

static rsp_status compare_with_checkpoint(const checkpoint *start, const options *given, const inputs *in) {
    if (settings_compare(given, start->settings, start->folder) != RSP_OK)
        return RSP_FAIL(RSP_INVALID, "%s; give the same, or start a new run with that folder as --model",
                        rsp_last_error());
    RSP_TRY(compare_model(start, &in->model.config));
    if (!checkpoint_comes_from(start, in->model.fingerprint) && !lies_in(in->model.folder, given->out))
        return RSP_FAIL(RSP_INVALID,
                        "--model has other weights than those that %s started from; give the same, or choose "
                        "another --out",
                        given->out);
    return checkpoint_positions(start, &in->data, NULL);
}

/* Without a checkpoint, only their paths tell that the inputs are the same. */
static rsp_status compare_with_settings(const options *given, json *settings) {
    static const char *const INPUTS[] = {"model", "data"};
    char path[PATH_MAX];
    json *before;
    RSP_TRY(path_join(path, given->out, SETTINGS_FILE));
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

/* 0 if there is no model. One that this run did not write is not to be replaced. */
static rsp_status find_model_step(const char *out, int64_t *step, rsp_type *type) {
    char path[PATH_MAX];
    safetensors_file file;
    *step = 0;
    if (!has(out, MODEL_FOLDER)) return RSP_OK;
    RSP_TRY(path_join(path, out, MODEL_FOLDER "/" WEIGHTS_FILE));
    rsp_status status = safetensors_open(path, &file);
    if (status == RSP_OK && file.tensors.count > 0)
        *step = safetensors_step(&file), *type = file.tensors.items[file.tensors.count - 1].type;
    safetensors_close(&file);
    if (*step > 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s/" MODEL_FOLDER " is damaged or not this run's; move it away", out);
}

static void tell_start(const run_folder *folder, const options *given) {
    int64_t steps = given->optimizer.steps, steps_before = steps;
    json_as_integer(json_get(folder->start.settings, "steps"), &steps_before);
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

/* Of its narrowest tensor, which a file of ours has last. */
static rsp_type wanted_type(const options *given, const inputs *in) {
    const parameters *all = &in->model.parameters;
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

rsp_status run_folder_examine(run_folder *folder, const options *given, json *settings, const inputs *in) {
    int64_t model_step;
    rsp_type type = RSP_F32;
    if (folder->start.step > 0)
        RSP_TRY(compare_with_checkpoint(&folder->start, given, in));
    else if (has(given->out, SETTINGS_FILE) || has(given->out, METRICS_FILE) || has(given->out, MODEL_FOLDER))
        RSP_TRY(compare_with_settings(given, settings));
    RSP_TRY(find_model_step(given->out, &model_step, &type));
    int64_t done = rsp_max(folder->start.step, model_step);
    if (done > given->optimizer.steps)
        return RSP_FAIL(RSP_INVALID,
                        "--steps is %" PRId64 ", but %s has done %" PRId64 "; --steps counts from the start",
                        given->optimizer.steps, given->out, done);
    folder->is_finished = model_step == given->optimizer.steps;
    if (folder->is_finished && options_have(given, "--save-type") && type != wanted_type(given, in))
        return plan_conversion(folder, given, type);
    tell_start(folder, given);
    return RSP_OK;
}
