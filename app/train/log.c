/* Writes a line of metrics.jsonl for each step, and prints progress to standard error. */
#include <math.h>

#include "base/clock.h"
#include "os/file.h"
#include "os/message.h"
#include "train/training.h"

rsp_status log_open(run_log *log, const training *run) {
    *log = (run_log){.run = run, .opened_at = rsp_seconds(), .printed_at = rsp_seconds()};
    RSP_TRY(path_format(log->path, "%s", PATH_IN(run->given->out, METRICS_FILE)));
    log->stream = fopen(log->path, run->given->resume ? "ab" : "wbx");
    return log->stream ? RSP_OK : FILE_FAIL("create", log->path);
}

/* A run that ends before its first line removes the log, so that it is not in the next run's way. */
void log_close(run_log *log) {
    if (!log->stream) return;
    bool is_empty = ftell(log->stream) == 0;
    fclose(log->stream);
    if (!is_empty || folder_has(log->run->given->out, MODEL_FOLDER)) return;
    path_remove(log->path);
    if (!log->run->folder.had_settings) path_remove(PATH_IN(log->run->given->out, SETTINGS_FILE));
}

/* Steps */

/* Whether the loss is more than a cross-entropy. */
static bool has_parts(const run_log *log) {
    const rsp_objective *objective = &log->run->engine.objective;
    return objective->kind != RSP_OBJECTIVE_LM || objective->kl_coef != 0 || objective->entropy_coef != 0;
}

static void print_step(const run_log *log, const step_report *r) {
    int64_t steps = log->run->given->optimizer.steps, done = r->step - log->run->folder.start.step;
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
    if (r->eval_targets > 0)
        fprintf(stderr, "step %" PRId64 "/%" PRId64 "  eval loss %.4f over %" PRId64 " targets\n", r->step,
                steps, r->eval_loss, r->eval_targets);
}

/* JSON has no word for a number that is not finite. */
static void write_number(const run_log *log, const char *name, double value) {
    fprintf(log->stream, isfinite(value) ? ", \"%s\": %.17g" : ", \"%s\": null", name, value);
}

static void write_parts(const run_log *log, const rsp_metrics *m) {
    write_number(log, "policy_loss", m->policy);
    write_number(log, "kl", log->run->has_ref_logprobs ? m->kl : NAN);
    write_number(log, "entropy", m->entropy);
    write_number(log, "clipped_share", m->clipped);
    write_number(log, "abs_log_ratio", m->abs_log_ratio);
}

rsp_status log_step(run_log *log, const step_report *report) {
    const step_result *result = &report->result;
    if (result->targets == 0)
        message_print("warning: step %" PRId64 " has no target, so its loss and gradients are 0",
                      report->step);
    print_step(log, report);
    log->printed_at = rsp_seconds();
    fprintf(log->stream, "{\"step\": %" PRId64, report->step);
    write_number(log, "loss", result->metrics.loss);
    write_number(log, "grad_norm", result->gradient_norm);
    fprintf(log->stream,
            ", \"lr\": %.15g, \"tokens\": %" PRId64 ", \"targets\": %" PRId64
            ", \"seconds\": %.6f, \"fill\": %.6g",
            report->rate, result->tokens, result->targets, report->seconds,
            (double)result->tokens / (double)result->rows / (double)log->run->folder.data->packing.seq_len);
    if (report->is_skipped) fputs(", \"skipped\": true", log->stream);
    if (has_parts(log)) write_parts(log, &result->metrics);
    if (report->eval_targets > 0) {
        write_number(log, "eval_loss", report->eval_loss);
        fprintf(log->stream, ", \"eval_targets\": %" PRId64, report->eval_targets);
    }
    fputs("}\n", log->stream);
    return fflush(log->stream) == 0 ? RSP_OK : FILE_FAIL("write to", log->path);
}

void log_progress(run_log *log, int64_t step, const char *task, double share) {
    if (rsp_seconds() < log->printed_at + log->run->given->progress_every) return;
    log->printed_at = rsp_seconds();
    fprintf(stderr, "  within step %" PRId64 ": %3.0f%%  %s\n", step, 100 * share, task);
}
