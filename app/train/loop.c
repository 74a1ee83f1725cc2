#include "train/loop.h"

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
    int64_t saved_step;
    bool stops;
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

static rsp_status check_finite(const training *run, int64_t step, const step_result *result) {
    if (isfinite(result->metrics.loss) && isfinite(result->gradient_norm)) return RSP_OK;
    return RSP_FAIL(RSP_SYSTEM,
                    "step %" PRId64 " has loss %g and gradient norm %g; stopped before the update (%s)", step,
                    result->metrics.loss, result->gradient_norm,
                    step > 1 ? "try a lower --lr"
                    : run->learner.objective.kind == RSP_OBJECTIVE_LM
                        ? "are the model's weights finite?"
                        : "are the model's weights finite, and the rollouts' log-probs near its own?");
}

static size_t position_bytes(const rank_state *r) {
    return (size_t)r->run->data->sources.count * sizeof(data_position);
}

static rsp_status learn(rank_state *r, step_report *report) {
    const training *run = r->run;
    training_state *state = &r->state;
    int64_t step = state->step + 1;
    double start = rsp_seconds();
    r->group->seconds_waited = 0;
    *report = (step_report){.step = step, .rate = optimizer_rate(&run->optimizer, step)};
    RSP_TRY(rsp_group_agree(r->group, packer_next_step(&r->rows)));
    RSP_TRY(learner_step(&state->learner, r->rows.rows.items, r->rows.rows.count, &report->result));
    RSP_TRY(check_finite(run, step, &report->result));
    if (step == 1 && run->gradients_path) RSP_TRY(write_gradients(run, state));

    timeline_mark(&r->phases, "update", -1);
    optimizer_update(&state->optimizer, &state->learner.model, step, report->result.gradient_norm);
    state->step = step;
    memcpy(state->positions, r->rows.positions, position_bytes(r));
    double waited = r->group->seconds_waited;
    RSP_TRY(rsp_sum_over_ranks(r->group, &waited));
    report->seconds = rsp_seconds() - start;
    report->waiting = waited / report->seconds / r->group->degree;
    return timeline_flush(&r->phases);
}

static bool is_due(const rank_state *r, int64_t every) { return every > 0 && r->state.step % every == 0; }
static bool is_last(const rank_state *r) { return r->state.step == r->run->optimizer.steps; }

static rsp_status save(rank_state *r) {
    if (r->saved_step == r->state.step) return RSP_OK;
    RSP_TRY(write_checkpoint(r->run, &r->state));
    r->saved_step = r->state.step;
    return prune_checkpoints(r->run, r->group);
}

/* A step that is done gets its line, whatever becomes of its evaluation. */
static rsp_status take_step(rank_state *r) {
    const training *run = r->run;
    step_report report;
    RSP_TRY(learn(r, &report));
    rsp_status evaluated = RSP_OK;
    if (run->eval_data && (is_due(r, run->routine.eval_every) || is_last(r)))
        evaluated = evaluation_run(&r->evaluation, &report.evaluated);
    if (evaluated != RSP_OK && !r->stops) return evaluated;
    rsp_status logged = rsp_group_agree(r->group, r->leads ? log_step(&r->log, &report) : RSP_OK);
    if (logged != RSP_OK) return r->stops = false, logged;
    if (evaluated != RSP_OK && r->leads)
        message_print("note: step %" PRId64
                      " has no eval_loss, since its evaluation was stopped; `score` can give it",
                      report.step);
    RSP_TRY(evaluated);
    return is_due(r, run->routine.save_every) ? save(r) : RSP_OK;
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

static rsp_status train(rank_state *r) {
    const training *run = r->run;
    RSP_TRY(learner_init(&r->state.learner, r->group, &run->learner));
    RSP_TRY(rsp_group_agree(r->group, set_up(r)));
    if (run->start->step > 0) RSP_TRY(read_checkpoint(run, &r->state));
    memcpy(r->rows.positions, r->state.positions, position_bytes(r));
    r->saved_step = r->state.step;
    stop_listen();
    RSP_TRY(rsp_group_agree(r->group, r->leads ? rewind_to_start(run) : RSP_OK));
    RSP_TRY(rsp_group_agree(r->group, r->leads ? log_open(&r->log, run) : RSP_OK));
    RSP_TRY(timeline_open(&r->phases, r->group, run->trace_path));
    while (!is_last(r)) {
        rsp_status status = take_step(r);
        if (status != RSP_OK) return r->stops ? stop(r) : status;
    }
    if (run->resumes || run->routine.save_every > 0) RSP_TRY(save(r));
    return write_model(run, &r->state);
}

rsp_status train_rank(rsp_group *group, void *context) {
    rank_state r = {.run = context, .group = group, .leads = group->rank == 0};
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
