#include "train/rewind.h"

#include "io/durable.h"
#include "io/message.h"

static rsp_status write_settings(const training *run) {
    char path[PATH_MAX], draft[PATH_MAX];
    RSP_TRY(path_join(path, run->out, SETTINGS_FILE));
    RSP_TRY(path_private(draft, path));
    RSP_TRY(json_write_file(draft, run->settings));
    return path_replace(path, draft);
}

static rsp_status set_aside(const char *out, const char *name, const char *new_name) {
    char path[PATH_MAX], wanted[PATH_MAX], aside[PATH_MAX];
    RSP_TRY(path_join(path, out, name));
    if (!path_exists(path)) return RSP_OK;
    RSP_TRY(path_join(wanted, out, new_name));
    RSP_TRY(path_choose_unused(aside, wanted));
    if (rename(path, aside) != 0) return FILE_FAIL("rename", path);
    message_print("note: %s of the shorter run is now %s", name, aside);
    return RSP_OK;
}

/* A run that finished without a checkpoint can only be trained again. What it gave is kept. The model
 * moves last, since it tells a restart that there is something to keep. */
static rsp_status keep_shorter_run(const training *run) {
    char model[PATH_MAX];
    RSP_TRY(path_join(model, run->out, MODEL_FOLDER));
    if (run->start->step > 0 || !path_exists(model)) return RSP_OK;
    RSP_TRY(set_aside(run->out, METRICS_FILE, "earlier-" METRICS_FILE));
    return set_aside(run->out, MODEL_FOLDER, "earlier-" MODEL_FOLDER);
}

static rsp_status rewind_metrics(const training *run) {
    char metrics[PATH_MAX], path[PATH_MAX], draft[PATH_MAX];
    RSP_TRY(path_join(metrics, run->out, METRICS_FILE));
    RSP_TRY(path_private(draft, metrics));
    RSP_TRY(path_join(path, run->start->folder, METRICS_FILE));
    RSP_TRY(run->start->step > 0 ? file_copy(draft, path) : file_write(draft, (byte_span){"", 0}));
    return path_replace(metrics, draft);
}

rsp_status remove_run_drafts(const char *out) {
    static const struct {
        const char *folder, *name;
    } WRITTEN[] = {{".", SETTINGS_FILE},         {".", METRICS_FILE},
                   {".", MODEL_FOLDER},          {".", "earlier-" MODEL_FOLDER "*"},
                   {MODEL_FOLDER, MODEL_FOLDER}, {CHECKPOINTS_FOLDER, "step-*"}};
    for (int64_t i = 0; i < RSP_COUNT(WRITTEN); i++) {
        char folder[PATH_MAX];
        RSP_TRY(path_join(folder, out, WRITTEN[i].folder));
        RSP_TRY(folder_remove_drafts(folder, WRITTEN[i].name));
    }
    return RSP_OK;
}

/* The settings come before any other file, since they tell a restart that the folder is a run's. */
rsp_status rewind_to_start(const training *run) {
    if (!run->resumes) return write_settings(run);
    RSP_TRY(remove_run_drafts(run->out));
    RSP_TRY(write_settings(run));
    if (run->only_converts) return RSP_OK;
    RSP_TRY(checkpoints_set_aside(run->out, run->start->step));
    RSP_TRY(keep_shorter_run(run));
    return rewind_metrics(run);
}
