/* Runs the training loop on one rank: it steps, evaluates, saves, and stops on a signal or an error. */
#include <float.h>
#include <math.h>

#include "base/clock.h"
#include "checkpoint/run_folder.h"
#include "checkpoint/save.h"
#include "launch/launch.h"
#include "os/message.h"
#include "train/training.h"

typedef struct rank_state {
    const training *run;
    rsp_group *group;
    training_state state;
    int64_t saved_step, tried_step; /* the last saved, and the last that saving was tried for */
    int64_t timed_step;             /* its checkpoint was due to the timer, so the next one replaces it */
    double saved_at;
    bool stops, is_time_to_save;
    packer rows;
    packer eval_rows; /* evaluation has its own rows and activations, so it changes no bit of training */
    row_runner eval_runner;
    run_log log;
    timeline phases;
} rank_state;

/* Within a step. A step changes nothing before its update, so it can be cancelled at any layer. */

static rsp_status check_stop(rank_state *r) {
    RSP_TRY(stop_is_asked(r->group, &r->stops));
    return r->stops ? RSP_FAIL(RSP_SYSTEM, "asked to stop") : RSP_OK;
}

/* Backward takes about twice as long as forward. */
static rsp_status on_training_layer(void *context, int64_t layer, bool backward) {
    rank_state *r = context;
    const engine *e = &r->state.engine;
    int64_t layers = r->run->engine.source->config.layers;
    double in_micro_batch = (double)(backward ? 3 * layers - 2 * layer - 1 : layer) / (double)(3 * layers);
    const char *task =
        FORMAT(128, "micro-batch %" PRId64 "/%" PRId64 ", %s layer %" PRId64 "/%" PRId64, e->micro_batch + 1,
               e->micro_batches.count, backward ? "backward" : "forward", layer + 1, layers);
    if (is_root(r->group)) log_progress(&r->log, r->state.step + 1, task, engine_progress(e, in_micro_batch));
    return check_stop(r);
}

static rsp_status on_evaluation_layer(void *context, int64_t layer, bool backward) {
    (void)backward;
    rank_state *r = context;
    const packer *from = &r->eval_rows;
    double in_micro_batch = (double)layer / (double)r->run->engine.source->config.layers, packed = 0;
    for (int64_t i = 0; i < from->samples.count; i++)
        packed += (double)rsp_length(from->samples.items[i].tokens);
    double done =
        (double)from->positions->tokens - packed * (1 - engine_progress(&r->state.engine, in_micro_batch));
    if (is_root(r->group))
        log_progress(&r->log, r->state.step, "evaluating", done / (double)from->dataset->tokens);
    return check_stop(r);
}

/* A step */

/* AdamW squares the gradient in fp32. */
static bool is_finite_step(const training *run, const step_result *result) {
    return isfinite(result->metrics.loss) && isfinite(result->gradient_norm) &&
           (run->given->optimizer.max_gradient_norm > 0 || result->gradient_norm < sqrtf(FLT_MAX));
}

/* Collective. A term's gradient is about its advantage over the step's targets, unless its ratio exploded. */
static rsp_status explain_bad_step(const rank_state *r, int64_t step, const step_result *result) {
    enum { HUGE_GRADIENT = 1 << 20 };
    const document *first = &r->rows.rows.items->samples->record;
    rsp_status blamed = RSP_OK;
    if (result->largest_gradient > HUGE_GRADIENT)
        blamed = DOCUMENT_FAIL(&result->worst_record,
                               "its advantage is huge, or its old_logprobs or ref_logprobs are far "
                               "from the model's");
    if (rsp_group_agree(r->group, blamed) == RSP_OK)
        DOCUMENT_FAIL(first, "the step starts with this record; %s",
                      step > 1 ? "try a lower --lr" : "are the model's weights finite?");
    return RSP_FAIL(RSP_SYSTEM, "step %" PRId64 " has loss %g and gradient norm %g; %s (%s)", step,
                    result->metrics.loss, result->gradient_norm,
                    r->run->given->skips_bad_steps
                        ? "its update is skipped"
                        : "stopped before the update, which --skip-bad-steps would leave out",
                    rsp_last_error());
}

static size_t position_bytes(const rank_state *r) {
    return (size_t)r->run->folder.data->sources.count * sizeof(data_position);
}

static rsp_status compute_step(rank_state *r, step_report *report) {
    const training *run = r->run;
    training_state *state = &r->state;
    int64_t step = state->step + 1;
    double start = rsp_seconds();
    double waited = rsp_group_seconds_waited(r->group);
    *report = (step_report){.step = step, .rate = optimizer_rate(&run->given->optimizer, step)};
    RSP_TRY(rsp_group_agree(r->group, packer_next_step(&r->rows)));
    RSP_TRY(engine_step(&state->engine, step, r->rows.rows.items, r->rows.rows.count, &report->result));
    report->is_skipped = !is_finite_step(run, &report->result);
    if (report->is_skipped) {
        rsp_status status = explain_bad_step(r, step, &report->result);
        if (!run->given->skips_bad_steps) return status;
        if (is_root(r->group)) message_print("warning: %s", rsp_last_error());
    }
    if (step == 1 && run->given->save_gradients) RSP_TRY(write_gradients(&run->folder, state));

    timeline_mark(&r->phases, "update", -1);
    if (!report->is_skipped)
        optimizer_update(&state->optimizer, &state->engine.model, step, report->result.gradient_norm);
    state->step = step;
    memcpy(state->positions, r->rows.positions, position_bytes(r));
    double minutes = run->given->save_every == 0 ? run->given->save_minutes : 0;
    double sums[] = {rsp_group_seconds_waited(r->group) - waited,
                     is_root(r->group) && minutes > 0 && rsp_seconds() > r->saved_at + 60 * minutes};
    RSP_TRY(rsp_all_reduce(r->group, sums, RSP_COUNT(sums)));
    report->seconds = rsp_seconds() - start;
    report->waiting = sums[0] / report->seconds / rsp_group_degree(r->group);
    r->is_time_to_save = sums[1] > 0;
    return RSP_OK;
}

/* Adds the cross-entropy on the held-out data to the report, unless it fails. */
static rsp_status evaluate(rank_state *r, step_report *report) {
    packer *from = &r->eval_rows;
    double sum = 0;
    int64_t targets = 0;
    *from->positions = (data_position){0};
    do {
        RSP_TRY(rsp_group_agree(r->group, packer_next_step(from)));
        RSP_TRY(engine_evaluate(&r->state.engine, &r->eval_runner, from->rows.items, from->rows.count, &sum));
        for (int64_t i = 0; i < from->rows.count; i++) targets += from->rows.items[i].targets;
    } while (!packer_ended_epoch(from));
    report->eval_loss = sum / (double)targets, report->eval_targets = targets;
    return RSP_OK;
}

static bool is_due(const rank_state *r, int64_t every) { return every > 0 && r->state.step % every == 0; }
static bool is_last(const rank_state *r) { return r->state.step == r->run->given->optimizer.steps; }

static rsp_status save(rank_state *r) {
    int64_t superseded = r->timed_step;
    if (r->saved_step == r->state.step) return RSP_OK;
    r->tried_step = r->state.step;
    RSP_TRY(write_checkpoint(&r->run->folder, &r->state));
    r->saved_step = r->state.step, r->saved_at = rsp_seconds();
    r->timed_step = r->is_time_to_save ? r->state.step : 0;
    if (superseded > 0) RSP_TRY(ON_ROOT(r->group, checkpoint_remove(r->run->given->out, superseded)));
    return r->run->given->keep > 0
               ? ON_ROOT(r->group, checkpoints_prune(r->run->given->out, r->run->given->keep))
               : RSP_OK;
}

/* A finished step is always logged, even if writing its trace or its evaluation fails. */
static rsp_status take_step(rank_state *r) {
    const training *run = r->run;
    step_report report;
    RSP_TRY(compute_step(r, &report));
    rsp_status status = timeline_flush(&r->phases);
    if (status == RSP_OK && run->eval_data.sources.count > 0 &&
        (is_due(r, run->given->eval_every) || is_last(r)))
        status = evaluate(r, &report);
    if (status != RSP_OK && rsp_group_is_aborted(r->group)) return status;
    rsp_status logged = ON_ROOT(r->group, log_step(&r->log, &report));
    if (logged != RSP_OK) return r->stops = false, logged;
    if (r->stops && is_root(r->group))
        message_print("note: step %" PRId64
                      " has no eval_loss, since its evaluation was stopped; `score` can give it",
                      report.step);
    RSP_TRY(status);
    return is_due(r, run->given->save_every) || r->is_time_to_save ? save(r) : RSP_OK;
}

/* The run */

static rsp_status set_up(rank_state *r) {
    const training *run = r->run;
    engine *e = &r->state.engine;
    e->runner.decoder.hooks = (decoder_hooks){&r->phases, on_training_layer, r};
    RSP_TRY(optimizer_init(&r->state.optimizer, &run->given->optimizer, &e->model));
    RSP_TRY(RSP_NEW(r->state.positions, run->folder.data->sources.count));
    RSP_TRY(packer_init(&r->rows, run->folder.data));
    if (run->eval_data.sources.count == 0) return RSP_OK;
    RSP_TRY(packer_init(&r->eval_rows, &run->eval_data));
    RSP_TRY(runner_init(&r->eval_runner, &run->eval_rows, e->runner.decoder.config, &e->model));
    r->eval_runner.decoder.hooks = (decoder_hooks){NULL, on_evaluation_layer, r};
    return RSP_OK;
}

static rsp_status stop(rank_state *r) {
    if (r->state.step == 0) return RSP_FAIL(RSP_SYSTEM, "stopped by a signal before the first step was done");
    RSP_TRY(save(r));
    return RSP_FAIL(RSP_SYSTEM,
                    "stopped by a signal, with step %" PRId64 " of %" PRId64 " saved; go on with --resume",
                    r->state.step, r->run->given->optimizer.steps);
}

/* No step changes anything before its update, so the last finished step can still be saved, unless the ranks
 * have lost contact with each other. */
static rsp_status fail(rank_state *r, rsp_status status) {
    const char *cause = FORMAT(RSP_ERROR_BYTES, "%s", rsp_last_error());
    if (r->tried_step < r->state.step && (!rsp_group_is_aborted(r->group) || rsp_group_degree(r->group) == 1))
        save(r);
    return RSP_FAIL(status, "%s", cause);
}

static rsp_status take_steps(rank_state *r) {
    const training *run = r->run;
    while (!is_last(r)) RSP_TRY(take_step(r));
    if (run->given->resume || run->given->save_every > 0 || r->saved_step > 0) RSP_TRY(save(r));
    return write_model(&run->folder, &r->state);
}

static rsp_status train(rank_state *r) {
    const training *run = r->run;
    RSP_TRY(engine_init(&r->state.engine, r->group, &run->engine));
    RSP_TRY(rsp_group_agree(r->group, set_up(r)));
    if (run->folder.only_converts) {
        stop_listen();
        RSP_TRY(ON_ROOT(r->group, run_folder_rewind(&run->folder)));
        return convert_model(&run->folder, &r->state);
    }
    if (run->folder.start.step > 0) RSP_TRY(read_checkpoint(&run->folder, &r->state));
    memcpy(r->rows.positions, r->state.positions, position_bytes(r));
    r->saved_step = r->state.step, r->saved_at = rsp_seconds();
    stop_listen();
    RSP_TRY(ON_ROOT(r->group, run_folder_rewind(&run->folder)));
    RSP_TRY(ON_ROOT(r->group, log_open(&r->log, run)));
    RSP_TRY(timeline_open(&r->phases, r->state.engine.device, run->given->trace ? run->folder.trace : NULL));
    rsp_status status = take_steps(r);
    return status == RSP_OK ? RSP_OK : r->stops ? stop(r) : fail(r, status);
}

rsp_status train_rank(rsp_group *group, void *context) {
    rank_state r = {.run = context, .group = group};
    rsp_status status = train(&r);
    if (status != RSP_OK && r.saved_step > 0 && !(r.stops && r.saved_step == r.state.step))
        rsp_set_error("%s; the checkpoint of step %" PRId64 " is whole, and --resume goes on from it",
                      rsp_last_error(), r.saved_step);
    timeline_close(&r.phases);
    log_close(&r.log);
    runner_free(&r.eval_runner);
    packer_free(&r.eval_rows);
    packer_free(&r.rows);
    free(r.state.positions);
    optimizer_free(&r.state.optimizer);
    engine_free(&r.state.engine);
    return status;
}
