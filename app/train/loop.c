#include "train/loop.h"

#include <float.h>
#include <math.h>

#include "base/clock.h"
#include "io/message.h"
#include "launch/stop.h"
#include "train/log.h"
#include "train/outputs.h"
#include "train/rewind.h"

typedef struct rank_state {
    const training *run;
    rsp_group *group;
    bool leads; /* only rank 0 writes */
    training_state state;
    int64_t saved_step, tried_step; /* the last that is in a checkpoint, and the last that was to be */
    int64_t timed_step;             /* whose checkpoint the clock asked for, so that the next replaces it */
    double saved_at;
    bool stops, is_time_to_save;
    packer rows;
    evaluation evaluation;
    run_log log;
    timeline phases;
} rank_state;

/* Within a step. It changes nothing before its update, so it can be given up at any layer. */

static rsp_status heed_stop(rank_state *r) {
    RSP_TRY(stop_is_asked(r->group, &r->stops));
    return r->stops ? RSP_FAIL(RSP_SYSTEM, "asked to stop") : RSP_OK;
}

/* Backward takes about twice as long as forward. */
static rsp_status watch_training(void *context, int64_t layer, bool backward) {
    rank_state *r = context;
    const learner *l = &r->state.learner;
    int64_t layers = r->run->learner.config->layers;
    double in_round = (double)(backward ? 3 * layers - 2 * layer - 1 : layer) / (double)(3 * layers);
    char task[128];
    snprintf(task, sizeof task, "round %" PRId64 "/%" PRId64 ", %s layer %" PRId64 "/%" PRId64, l->round + 1,
             l->rounds.count, backward ? "backward" : "forward", layer + 1, layers);
    if (r->leads) log_progress(&r->log, r->state.step + 1, task, learner_progress(l, in_round));
    return heed_stop(r);
}

static rsp_status watch_evaluation(void *context, int64_t layer, bool backward) {
    (void)backward;
    rank_state *r = context;
    if (r->leads)
        log_progress(&r->log, r->state.step, "evaluating", evaluation_progress(&r->evaluation, layer));
    return heed_stop(r);
}

/* A step */

/* AdamW squares the gradient in fp32. */
static bool is_sound(const training *run, const step_result *result) {
    return isfinite(result->metrics.loss) && isfinite(result->gradient_norm) &&
           (run->optimizer.max_gradient_norm > 0 || result->gradient_norm < sqrtf(FLT_MAX));
}

/* Collective. A term's gradient is about its advantage over the step's targets, unless its ratio has run
 * away. */
static rsp_status explain_bad_step(const rank_state *r, int64_t step, const step_result *result) {
    enum { STEEP = 1 << 20 };
    const document *first = &r->rows.rows.items->pieces->record;
    rsp_status blamed = RSP_OK;
    if (result->slope > STEEP)
        blamed = DOCUMENT_FAIL(&result->steepest,
                               "its advantage is huge, or its old_logprobs or ref_logprobs are far "
                               "from the model's");
    if (rsp_group_agree(r->group, blamed) == RSP_OK)
        DOCUMENT_FAIL(first, "the step starts with this record; %s",
                      step > 1 ? "try a lower --lr" : "are the model's weights finite?");
    return RSP_FAIL(RSP_SYSTEM, "step %" PRId64 " has loss %g and gradient norm %g; %s (%s)", step,
                    result->metrics.loss, result->gradient_norm,
                    r->run->routine.skips_bad_steps
                        ? "its update is skipped"
                        : "stopped before the update, which --skip-bad-steps would leave out",
                    rsp_last_error());
}

static size_t position_bytes(const rank_state *r) {
    return (size_t)r->run->data->sources.count * sizeof(data_position);
}

static rsp_status learn(rank_state *r, step_report *report) {
    const training *run = r->run;
    training_state *state = &r->state;
    int64_t step = state->step + 1;
    double start = rsp_seconds();
    double waited = rsp_group_seconds_waited(r->group);
    *report = (step_report){.step = step, .rate = optimizer_rate(&run->optimizer, step)};
    RSP_TRY(rsp_group_agree(r->group, packer_next_step(&r->rows)));
    RSP_TRY(learner_step(&state->learner, step, r->rows.rows.items, r->rows.rows.count, &report->result));
    report->is_skipped = !is_sound(run, &report->result);
    if (report->is_skipped) {
        rsp_status status = explain_bad_step(r, step, &report->result);
        if (!run->routine.skips_bad_steps) return status;
        if (r->leads) message_print("warning: %s", rsp_last_error());
    }
    if (step == 1 && run->gradients_path) RSP_TRY(write_gradients(run, state));

    timeline_mark(&r->phases, "update", -1);
    if (!report->is_skipped)
        optimizer_update(&state->optimizer, &state->learner.model, step, report->result.gradient_norm);
    state->step = step;
    memcpy(state->positions, r->rows.positions, position_bytes(r));
    double minutes = run->routine.save_every == 0 ? run->routine.save_minutes : 0;
    double sums[] = {rsp_group_seconds_waited(r->group) - waited,
                     r->leads && minutes > 0 && rsp_seconds() > r->saved_at + 60 * minutes};
    RSP_TRY(rsp_all_reduce(r->group, sums, RSP_COUNT(sums)));
    report->seconds = rsp_seconds() - start;
    report->waiting = sums[0] / report->seconds / rsp_group_degree(r->group);
    r->is_time_to_save = sums[1] > 0;
    return RSP_OK;
}

static bool is_due(const rank_state *r, int64_t every) { return every > 0 && r->state.step % every == 0; }
static bool is_last(const rank_state *r) { return r->state.step == r->run->optimizer.steps; }

static rsp_status save(rank_state *r) {
    int64_t superseded = r->timed_step;
    if (r->saved_step == r->state.step) return RSP_OK;
    r->tried_step = r->state.step;
    RSP_TRY(write_checkpoint(r->run, &r->state));
    r->saved_step = r->state.step, r->saved_at = rsp_seconds();
    r->timed_step = r->is_time_to_save ? r->state.step : 0;
    return prune_checkpoints(r->run, r->group, superseded);
}

/* A step that is done gets its line, whatever becomes of its trace and its evaluation. */
static rsp_status take_step(rank_state *r) {
    const training *run = r->run;
    step_report report;
    RSP_TRY(learn(r, &report));
    rsp_status status = timeline_flush(&r->phases);
    if (status == RSP_OK && run->eval_data && (is_due(r, run->routine.eval_every) || is_last(r)))
        status = evaluation_run(&r->evaluation, &report.evaluated);
    if (status != RSP_OK && rsp_group_is_aborted(r->group)) return status;
    rsp_status logged = rsp_group_agree(r->group, r->leads ? log_step(&r->log, &report) : RSP_OK);
    if (logged != RSP_OK) return r->stops = false, logged;
    if (r->stops && r->leads)
        message_print("note: step %" PRId64
                      " has no eval_loss, since its evaluation was stopped; `score` can give it",
                      report.step);
    RSP_TRY(status);
    return is_due(r, run->routine.save_every) || r->is_time_to_save ? save(r) : RSP_OK;
}

/* The run */

static rsp_status set_up(rank_state *r) {
    const training *run = r->run;
    learner *l = &r->state.learner;
    l->runner.decoder.watcher = (watcher){&r->phases, watch_training, r};
    RSP_TRY(optimizer_init(&r->state.optimizer, &run->optimizer, &l->model));
    RSP_TRY(RSP_NEW(r->state.positions, run->data->sources.count));
    RSP_TRY(packer_init(&r->rows, run->data));
    if (!run->eval_data) return RSP_OK;
    RSP_TRY(evaluation_init(&r->evaluation, l, run->eval_data, &run->eval_rows));
    r->evaluation.runner.decoder.watcher = (watcher){NULL, watch_evaluation, r};
    return RSP_OK;
}

static rsp_status stop(rank_state *r) {
    if (r->state.step == 0) return RSP_FAIL(RSP_SYSTEM, "stopped by a signal before the first step was done");
    RSP_TRY(save(r));
    return RSP_FAIL(RSP_SYSTEM,
                    "stopped by a signal, with step %" PRId64 " of %" PRId64 " saved; go on with --resume",
                    r->state.step, r->run->optimizer.steps);
}

/* No step changes anything before its update, so the last one that is done is sound. Only ranks that have
 * lost each other cannot put it together. */
static rsp_status fail(rank_state *r, rsp_status status) {
    char cause[RSP_ERROR_BYTES];
    snprintf(cause, sizeof cause, "%s", rsp_last_error());
    if (r->tried_step < r->state.step && (!rsp_group_is_aborted(r->group) || rsp_group_degree(r->group) == 1))
        save(r);
    return RSP_FAIL(status, "%s", cause);
}

static rsp_status take_steps(rank_state *r) {
    const training *run = r->run;
    while (!is_last(r)) RSP_TRY(take_step(r));
    if (run->resumes || run->routine.save_every > 0 || r->saved_step > 0) RSP_TRY(save(r));
    return write_model(run, &r->state);
}

static rsp_status train(rank_state *r) {
    const training *run = r->run;
    RSP_TRY(learner_init(&r->state.learner, r->group, &run->learner));
    RSP_TRY(rsp_group_agree(r->group, set_up(r)));
    if (run->only_converts) {
        stop_listen();
        RSP_TRY(rsp_group_agree(r->group, r->leads ? rewind_to_start(run) : RSP_OK));
        return convert_model(run, &r->state);
    }
    if (run->start->step > 0) RSP_TRY(read_checkpoint(run, &r->state));
    memcpy(r->rows.positions, r->state.positions, position_bytes(r));
    r->saved_step = r->state.step, r->saved_at = rsp_seconds();
    stop_listen();
    RSP_TRY(rsp_group_agree(r->group, r->leads ? rewind_to_start(run) : RSP_OK));
    RSP_TRY(rsp_group_agree(r->group, r->leads ? log_open(&r->log, run) : RSP_OK));
    RSP_TRY(timeline_open(&r->phases, r->group, run->trace_path));
    rsp_status status = take_steps(r);
    return status == RSP_OK ? RSP_OK : r->stops ? stop(r) : fail(r, status);
}

rsp_status train_rank(rsp_group *group, void *context) {
    rank_state r = {.run = context, .group = group, .leads = rsp_group_rank(group) == 0};
    rsp_status status = train(&r);
    if (status != RSP_OK && r.saved_step > 0 && !(r.stops && r.saved_step == r.state.step))
        rsp_set_error("%s; the checkpoint of step %" PRId64 " is whole, and --resume goes on from it",
                      rsp_last_error(), r.saved_step);
    timeline_close(&r.phases);
    log_close(&r.log);
    evaluation_free(&r.evaluation);
    packer_free(&r.rows);
    free(r.state.positions);
    optimizer_free(&r.state.optimizer);
    learner_free(&r.state.learner);
    return status;
}
