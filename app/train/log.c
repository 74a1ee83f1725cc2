#include "train/log.h"

#include <math.h>

#include "base/clock.h"
#include "io/durable.h"
#include "io/message.h"

/* The files */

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

/* A run that finished without a checkpoint can only be trained again. What it gave is kept. */
static rsp_status keep_shorter_run(const training *run) {
    char model[PATH_MAX];
    RSP_TRY(path_join(model, run->out, MODEL_FOLDER));
    if (run->start->step > 0 || !path_exists(model)) return RSP_OK;
    RSP_TRY(set_aside(run->out, MODEL_FOLDER, "earlier-" MODEL_FOLDER));
    return set_aside(run->out, METRICS_FILE, "earlier-" METRICS_FILE);
}

static rsp_status rewind_folder(const run_log *log) {
    const training *run = log->run;
    char path[PATH_MAX], draft[PATH_MAX];
    RSP_TRY(path_join(path, run->out, CHECKPOINTS_FOLDER));
    RSP_TRY(folder_remove_drafts(run->out));
    RSP_TRY(folder_remove_drafts(path));
    RSP_TRY(checkpoints_set_aside(run->out, run->start->step));
    RSP_TRY(keep_shorter_run(run));
    RSP_TRY(path_private(draft, log->path));
    RSP_TRY(path_join(path, run->start->folder, METRICS_FILE));
    RSP_TRY(run->start->step > 0 ? file_copy(draft, path) : file_write(draft, (byte_span){"", 0}));
    return path_replace(log->path, draft);
}

rsp_status log_open(run_log *log, const training *run) {
    *log = (run_log){.run = run, .opened_at = rsp_seconds(), .printed_at = rsp_seconds()};
    RSP_TRY(path_join(log->path, run->out, METRICS_FILE));
    if (run->resumes) RSP_TRY(rewind_folder(log));
    RSP_TRY(write_settings(run));
    log->stream = fopen(log->path, run->resumes ? "ab" : "wbx");
    return log->stream ? RSP_OK : FILE_FAIL("create", log->path);
}

/* A run that ends before its first line leaves nothing in the way of the next. */
void log_close(run_log *log) {
    char path[PATH_MAX];
    if (!log->stream) return;
    bool is_empty = ftell(log->stream) == 0;
    fclose(log->stream);
    if (!is_empty || path_join(path, log->run->out, MODEL_FOLDER) != RSP_OK || path_exists(path)) return;
    path_remove(log->path);
    if (path_join(path, log->run->out, SETTINGS_FILE) == RSP_OK) path_remove(path);
}

/* Steps */

/* Whether the loss is more than a cross-entropy. */
static bool has_parts(const run_log *log) {
    const rsp_objective *objective = &log->run->learner.objective;
    return objective->kind != RSP_OBJECTIVE_LM || objective->kl_coef != 0 || objective->entropy_coef != 0;
}

static void print_step(const run_log *log, const step_report *r) {
    int64_t steps = log->run->optimizer.steps, done = r->step - log->run->start->step;
    int64_t left =
        lround(fmin((rsp_seconds() - log->opened_at) / (double)done * (double)(steps - r->step), 1e15));
    const rsp_metrics *m = &r->result.metrics;
    char kl[32] = "", parts[128] = "";
    if (log->run->has_ref_logprobs) snprintf(kl, sizeof kl, "  KL %.3g", m->kl);
    if (has_parts(log))
        snprintf(parts, sizeof parts, "%s  entropy %.3f  %.0f%% clipped", kl, m->entropy, 100 * m->clipped);
    fprintf(stderr,
            "step %" PRId64 "/%" PRId64
            "  loss %.4f%s  grad norm %.3g  %.0f tokens/s  %.0f GFLOP/s  %.0f%% waiting  %" PRId64
            ":%02d:%02d left\n",
            r->step, steps, m->loss, parts, r->result.gradient_norm, (double)r->result.tokens / r->seconds,
            r->result.flops / r->seconds / 1e9, 100 * r->waiting, left / 3600, (int)(left / 60 % 60),
            (int)(left % 60));
    if (r->evaluated.targets > 0)
        fprintf(stderr, "step %" PRId64 "/%" PRId64 "  eval loss %.4f over %" PRId64 " targets\n", r->step,
                steps, r->evaluated.loss, r->evaluated.targets);
}

/* What is only watched may overflow without harm to the run. */
static void write_watched(const run_log *log, const char *name, double value) {
    fprintf(log->stream, isfinite(value) ? ", \"%s\": %.17g" : ", \"%s\": null", name, value);
}

static void write_parts(const run_log *log, const rsp_metrics *m) {
    write_watched(log, "policy_loss", m->policy);
    write_watched(log, "kl", log->run->has_ref_logprobs ? m->kl : NAN);
    write_watched(log, "entropy", m->entropy);
    write_watched(log, "clipped_share", m->clipped);
    write_watched(log, "abs_log_ratio", m->abs_log_ratio);
}

rsp_status log_step(run_log *log, const step_report *report) {
    const step_result *result = &report->result;
    if (result->targets == 0)
        message_print("warning: step %" PRId64 " has no target, so its loss and gradients are 0",
                      report->step);
    print_step(log, report);
    log->printed_at = rsp_seconds();
    fprintf(log->stream,
            "{\"step\": %" PRId64
            ", \"loss\": %.17g, \"grad_norm\": %.17g, \"lr\": %.15g, \"tokens\": %" PRId64
            ", \"targets\": %" PRId64 ", \"seconds\": %.6f, \"fill\": %.6g",
            report->step, result->metrics.loss, result->gradient_norm, report->rate, result->tokens,
            result->targets, report->seconds,
            (double)result->tokens / (double)result->rows / (double)log->run->data->packing.seq_len);
    if (has_parts(log)) write_parts(log, &result->metrics);
    if (report->evaluated.targets > 0) {
        write_watched(log, "eval_loss", report->evaluated.loss);
        fprintf(log->stream, ", \"eval_targets\": %" PRId64, report->evaluated.targets);
    }
    fputs("}\n", log->stream);
    return fflush(log->stream) == 0 ? RSP_OK : FILE_FAIL("write to", log->path);
}

void log_progress(run_log *log, int64_t step, const char *task, double share) {
    if (rsp_seconds() < log->printed_at + log->run->routine.progress_every) return;
    log->printed_at = rsp_seconds();
    fprintf(stderr, "  within step %" PRId64 ": %3.0f%%  %s\n", step, 100 * share, task);
}
