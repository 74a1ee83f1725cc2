#include "train/log.h"

#include <math.h>

#include "io/file.h"
#include "io/message.h"

rsp_status log_open(run_log *log, const char *folder, int64_t steps, const rsp_objective *objective,
                    const dataset *data) {
    *log = (run_log){.steps = steps, .has_kl = true};
    log->has_parts =
        objective->kind != RSP_OBJECTIVE_LM || objective->kl_coef != 0 || objective->entropy_coef != 0;
    for (int64_t i = 0; i < data->documents.count; i++)
        log->has_kl &= data->documents.items[i].has_logprobs[REF_POLICY];
    RSP_TRY(folder_make(folder));
    RSP_TRY(path_join(log->path, folder, METRICS_FILE));
    return file_create(log->path, &log->stream);
}

/* A run that ends before its first line leaves nothing in the way of the next. */
void log_close(run_log *log) {
    if (!log->stream) return;
    if (ftell(log->stream) == 0) path_remove(log->path);
    fclose(log->stream);
}

static void print_progress(const run_log *log, int64_t step, const step_result *result, double seconds,
                           double waiting) {
    int64_t left = lround(log->seconds / (double)step * (double)(log->steps - step));
    const rsp_metrics *m = &result->metrics;
    char kl[32] = "", parts[128] = "";
    if (log->has_kl) snprintf(kl, sizeof kl, "  KL %.3g", m->kl);
    if (log->has_parts)
        snprintf(parts, sizeof parts, "%s  entropy %.3f  %.0f%% clipped", kl, m->entropy, 100 * m->clipped);
    fprintf(stderr,
            "step %" PRId64 "/%" PRId64
            "  loss %.4f%s  grad norm %.3g  %.0f tokens/s  %.0f GFLOP/s  %.0f%% waiting  %" PRId64
            ":%02d:%02d left\n",
            step, log->steps, m->loss, parts, result->gradient_norm, (double)result->tokens / seconds,
            result->flops / seconds / 1e9, 100 * waiting, left / 3600, (int)(left / 60 % 60),
            (int)(left % 60));
}

/* A KL that is only watched may overflow without harm to the run. */
static void write_parts(const run_log *log, const rsp_metrics *m) {
    char kl[32] = "null";
    if (log->has_kl && isfinite(m->kl)) snprintf(kl, sizeof kl, "%.17g", m->kl);
    fprintf(log->stream,
            ", \"policy_loss\": %.17g, \"kl\": %s, \"entropy\": %.17g, \"clipped_share\": %.17g"
            ", \"abs_log_ratio\": %.17g",
            m->policy, kl, m->entropy, m->clipped, m->abs_log_ratio);
}

rsp_status log_step(run_log *log, int64_t step, const step_result *result, double rate, double seconds,
                    double waiting) {
    log->seconds += seconds;
    if (result->targets == 0)
        message_print("warning: step %" PRId64 " has no target, so its loss and gradients are 0", step);
    print_progress(log, step, result, seconds, waiting);
    fprintf(
        log->stream,
        "{\"step\": %" PRId64 ", \"loss\": %.17g, \"grad_norm\": %.17g, \"lr\": %.15g, \"tokens\": %" PRId64
        ", \"targets\": %" PRId64 ", \"seconds\": %.6f",
        step, result->metrics.loss, result->gradient_norm, rate, result->tokens, result->targets, seconds);
    if (log->has_parts) write_parts(log, &result->metrics);
    fputs("}\n", log->stream);
    return fflush(log->stream) == 0 ? RSP_OK : FILE_FAIL("write to", log->path);
}
