#include "train/learner.h"

#include <math.h>

rsp_status learner_check(const learner_settings *settings, int cp) {
    rsp_cpu *cpu;
    RSP_TRY(rsp_cpu_create(1, settings->kernels.isa, &cpu));
    rsp_cpu_destroy(cpu);
    RSP_TRY(rsp_objective_check(&settings->objective));
    sharder trial;
    rsp_status status = sharder_init(&trial, 0, cp, settings->config, settings->rows.splitting, 0);
    if (status == RSP_OK) status = sharder_cut(&trial, &(row){0}, &(row_content){0}, &(shard){0});
    sharder_free(&trial);
    return status;
}

static rsp_status read_part(void *context, int64_t tensor, rsp_range part, float *values) {
    const learner_settings *s = context;
    return first_weights_read(s->weights, &s->parameters->tensors.items[tensor], part, values);
}

static rsp_status set_up(learner *l, const learner_settings *s) {
    RSP_TRY(sharded_model_init(&l->model, s->parameters, l->group, rsp_attention_cpu(l->attention),
                               s->rows.keep != KEEP_NOTHING));
    if (s->weights) RSP_TRY(slices_visit(&l->model.slices, l->model.values, read_part, (void *)s));
    return runner_init(&l->runner, &s->rows, s->config, &l->model, l->replica_group, l->attention);
}

rsp_status learner_init(learner *l, rsp_group *group, const learner_settings *settings) {
    int cp = rsp_group_degree(group) / settings->replicas;
    *l = (learner){.group = group,
                   .replica = rsp_group_rank(group) / cp,
                   .replicas = settings->replicas,
                   .objective = settings->objective,
                   .drops = settings->drops,
                   .seed = settings->seed};
    RSP_TRY(rsp_group_agree(group, rsp_group_part(group, l->replica * cp, cp, &l->replica_group)));
    RSP_TRY(
        rsp_group_agree(group, rsp_attention_create(l->replica_group, &settings->kernels, &l->attention)));
    return rsp_group_agree(group, set_up(l, settings));
}

void learner_free(learner *l) {
    rounds_free(&l->rounds);
    runner_free(&l->runner);
    sharded_model_free(&l->model);
    rsp_attention_destroy(l->attention);
    rsp_group_destroy(l->replica_group);
}

static rsp_status deal(learner *l, const row_runner *runner, const row *rows, int64_t count, bool joins) {
    l->round = 0;
    return rsp_group_agree(l->group, rounds_deal(&l->rounds, runner->decoder.config, rows, count, l->replicas,
                                                 joins ? runner->settings.most_row_tokens : 0));
}

static rsp_status start_round(learner *l, row_runner *runner) {
    row joined;
    timeline_mark(runner->decoder.watcher.phases, "plan row", l->round);
    rsp_status status = rounds_join(&l->rounds, l->round, l->replica, &joined);
    status = rsp_group_agree(l->group, status == RSP_OK ? runner_prepare(runner, &joined) : status);
    if (status != RSP_OK) RSP_TRY(sharded_model_settle(&l->model));
    return status;
}

/* A replica's ranks all have its metrics, so its first speaks for it. */
static rsp_status sum_over_replicas(learner *l, rsp_metrics *m) {
    double sums[] = {m->loss, m->policy, m->kl, m->entropy, m->clipped, m->abs_log_ratio};
    if (rsp_group_rank(l->replica_group) > 0) memset(sums, 0, sizeof sums);
    RSP_TRY(rsp_all_reduce(l->group, sums, RSP_COUNT(sums)));
    *m = (rsp_metrics){sums[0], sums[1], sums[2], sums[3], sums[4], sums[5]};
    return RSP_OK;
}

static rsp_status measure_gradient(learner *l, double *norm) {
    rsp_cpu *cpu = l->model.cpu;
    double squares = layer_kernels_for(cpu)->sum_of_squares(cpu, l->model.gradients, l->model.slices.count);
    RSP_TRY(rsp_all_reduce(l->group, &squares, 1));
    *norm = sqrt(squares);
    return RSP_OK;
}

/* Of the row that this replica has in the running round. Checkpoints rely on these masks. */
static uint64_t dropout_seed(const learner *l, int64_t step, const row *rows) {
    const row *own = rounds_first_row(&l->rounds, l->round, l->replica);
    return rsp_hash(rsp_hash(rsp_hash(1, (uint64_t)l->seed), (uint64_t)step),
                    own ? (uint64_t)(own - rows) : 0);
}

/* A term's weight comes from the whole step, so losses and gradients are plain sums over rows and ranks. */
rsp_status learner_step(learner *l, int64_t step, const row *rows, int64_t count, step_result *result) {
    timeline *phases = l->runner.decoder.watcher.phases;
    timeline_mark(phases, "clear gradients", -1);
    clear_floats(l->model.cpu, l->model.gradients, l->model.slices.count);
    /* Joining rows would move their tokens, and so their dropout, by the number of replicas. */
    RSP_TRY(deal(l, &l->runner, rows, count, !l->drops));
    *result = (step_result){.rows = count, .flops = l->rounds.work};
    rsp_objective objective = l->objective;
    for (int64_t i = 0; i < count; i++) {
        objective.step_count +=
            objective.reduction == RSP_REDUCE_TOKEN ? rows[i].targets : rows[i].piece_count;
        result->tokens += rows[i].tokens;
        result->targets += rows[i].targets;
    }
    for (; l->round < l->rounds.count; l->round++) {
        RSP_TRY(start_round(l, &l->runner));
        if (l->drops) runner_drop(&l->runner, dropout_seed(l, step, rows));
        RSP_TRY(runner_learn(&l->runner, &objective, &result->metrics));
        double slope;
        const document *steepest = row_loss_steepest(&l->runner.loss, &slope);
        if (steepest && slope > result->slope) result->steepest = *steepest, result->slope = slope;
    }
    timeline_mark(phases, "sum gradients", -1);
    RSP_TRY(sharded_model_settle(&l->model));
    RSP_TRY(sum_over_replicas(l, &result->metrics));
    return measure_gradient(l, &result->gradient_norm);
}

rsp_status learner_evaluate(learner *l, row_runner *runner, const row *rows, int64_t count, double *sum) {
    double own = 0;
    RSP_TRY(deal(l, runner, rows, count, true));
    for (; l->round < l->rounds.count; l->round++) {
        RSP_TRY(start_round(l, runner));
        RSP_TRY(runner_predict(runner));
        for (int64_t i = 0; i < runner->own.predictions.count; i++) own -= runner->loss.logprobs[i];
    }
    RSP_TRY(sharded_model_settle(&l->model));
    RSP_TRY(rsp_all_reduce(l->group, &own, 1));
    *sum += own;
    return RSP_OK;
}
