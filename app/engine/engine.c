/* Runs a step's micro-batches, and reduces their metrics and gradients over all ranks. */
#include "engine/engine.h"

#include <math.h>

#include "device/devices.h"
#include "engine/shards.h"

rsp_status engine_check(const engine_settings *settings, int cp) {
    rsp_cpu *cpu;
    RSP_TRY(rsp_cpu_create(1, settings->device.isa, &cpu));
    rsp_cpu_destroy(cpu);
    RSP_TRY(rsp_objective_check(&settings->objective));
    sharder trial;
    rsp_status status = sharder_init(&trial, 0, cp, &settings->source->config, settings->rows.splitting, 0);
    if (status == RSP_OK) status = sharder_cut(&trial, &(row){0}, &(row_content){0}, &(shard){0});
    sharder_free(&trial);
    return status;
}

static rsp_status read_part(void *context, int64_t tensor, rsp_range part, float *values) {
    const source_model *from = context;
    return source_model_read(from, &from->parameters.tensors.items[tensor], part, values);
}

static rsp_status set_up(engine *e, const engine_settings *s) {
    RSP_TRY(e->device->allocate(e->device, sizeof *e->totals, (void **)&e->totals));
    RSP_TRY(sharded_model_init(&e->model, &s->source->parameters, &s->device, e->device,
                               s->rows.activations.keep != KEEP_NOTHING));
    RSP_TRY(runner_init(&e->runner, &s->rows, &s->source->config, &e->model));
    return s->skips_initial_weights ? RSP_OK
                                    : shards_write(&e->model, e->model.values, read_part, (void *)s->source);
}

rsp_status engine_init(engine *e, rsp_group *group, const engine_settings *settings) {
    int cp = rsp_group_degree(group) / settings->replicas;
    device_opener *open = settings->device.kind == DEVICE_CPU ? cpu_open : gpu_open;
    *e = (engine){.settings = settings, .group = group, .replica = rsp_group_rank(group) / cp};
    RSP_TRY(rsp_group_agree(group, rsp_group_part(group, e->replica * cp, cp, &e->replica_group)));
    RSP_TRY(open(&settings->device, group, e->replica_group, &e->device));
    return rsp_group_agree(group, set_up(e, settings));
}

void engine_free(engine *e) {
    micro_batches_free(&e->micro_batches);
    runner_free(&e->runner);
    sharded_model_free(&e->model);
    if (e->totals) e->device->release(e->device, e->totals);
    if (e->device) e->device->close(e->device);
    rsp_group_destroy(e->replica_group);
}

static rsp_status assign_rows(engine *e, const row_runner *runner, const row *rows, int64_t count,
                              bool joins) {
    e->micro_batch = 0;
    return rsp_group_agree(e->group, micro_batches_assign(&e->micro_batches, runner->decoder.config, rows,
                                                          count, e->settings->replicas,
                                                          joins ? runner->settings.most_row_tokens : 0));
}

static rsp_status start_micro_batch(engine *e, row_runner *runner) {
    row joined;
    timeline_mark(runner->decoder.hooks.phases, "plan row", e->micro_batch);
    rsp_status status = micro_batches_join(&e->micro_batches, e->micro_batch, e->replica, &joined);
    status = rsp_group_agree(e->group, status == RSP_OK ? runner_prepare(runner, &joined) : status);
    if (status != RSP_OK) RSP_TRY(sharded_model_wait(&e->model));
    return status;
}

/* The samples are numbered through this replica's micro-batches. */
static rsp_status find_worst_record(engine *e, uint64_t rating, step_result *result) {
    int64_t number = (uint32_t)~rating;
    result->largest_gradient = rsp_bits_float((uint32_t)(rating >> 32));
    if (result->largest_gradient == 0) return RSP_OK;
    for (int64_t micro_batch = 0;; micro_batch++) {
        row joined;
        RSP_TRY(micro_batches_join(&e->micro_batches, micro_batch, e->replica, &joined));
        if (number < joined.sample_count) return result->worst_record = joined.samples[number].record, RSP_OK;
        number -= joined.sample_count;
    }
}

static rsp_status read_totals(engine *e, step_result *result) {
    device *d = e->device;
    step_totals own;
    d->sum_squares(d, &e->totals->squares, e->model.gradients, e->model.count);
    RSP_TRY(d->finish(d));
    rsp_status status = d->read(d, &own, e->totals, sizeof own);
    RSP_TRY(
        rsp_group_agree(e->group, status == RSP_OK ? find_worst_record(e, own.worst_term, result) : status));
    const rsp_metrics *m = &own.metrics;
    double sums[] = {m->loss, m->policy, m->kl, m->entropy, m->clipped, m->abs_log_ratio};
    RSP_TRY(rsp_all_reduce(e->group, sums, RSP_COUNT(sums)));
    RSP_TRY(rsp_all_reduce(e->group, &own.squares, 1));
    result->metrics = (rsp_metrics){sums[0], sums[1], sums[2], sums[3], sums[4], sums[5]};
    result->gradient_norm = sqrt(own.squares);
    return RSP_OK;
}

/* The seed of this replica's row in the current micro-batch. Resumed runs rely on getting the same masks. */
static uint64_t dropout_seed(const engine *e, int64_t step, const row *rows) {
    const row *own = e->micro_batches.first_row;
    return rsp_hash(rsp_hash(rsp_hash(1, (uint64_t)e->settings->source->seed), (uint64_t)step),
                    own ? (uint64_t)(own - rows) : 0);
}

/* Loss terms are weighted over the whole step, so losses and gradients are plain sums over rows and ranks. */
rsp_status engine_step(engine *e, int64_t step, const row *rows, int64_t count, step_result *result) {
    timeline *phases = e->runner.decoder.hooks.phases;
    timeline_mark(phases, "clear gradients", -1);
    e->device->clear(e->device, e->model.gradients, e->model.count * (int64_t)sizeof(float));
    e->device->clear(e->device, e->totals, sizeof *e->totals);
    /* With dropout, rows are not joined: that would shift their tokens, and make the masks depend on the
     * number of replicas. */
    RSP_TRY(assign_rows(e, &e->runner, rows, count, !e->settings->has_dropout));
    *result = (step_result){.rows = count, .flops = e->micro_batches.work};
    rsp_objective objective = e->settings->objective;
    for (int64_t i = 0; i < count; i++) {
        objective.step_count +=
            objective.reduction == RSP_REDUCE_TOKEN ? rows[i].targets : rows[i].sample_count;
        result->tokens += rows[i].tokens;
        result->targets += rows[i].targets;
    }
    for (int64_t samples = 0; e->micro_batch < e->micro_batches.count; e->micro_batch++) {
        RSP_TRY(start_micro_batch(e, &e->runner));
        e->runner.own.dropout.is_on = e->settings->has_dropout;
        e->runner.own.dropout.seed = dropout_seed(e, step, rows);
        RSP_TRY(runner_train(&e->runner, &objective, samples, e->totals));
        samples += rsp_terms_summarize(e->runner.own.terms)->samples;
    }
    timeline_mark(phases, "sum gradients", -1);
    RSP_TRY(sharded_model_wait(&e->model));
    return read_totals(e, result);
}

rsp_status engine_evaluate(engine *e, row_runner *runner, const row *rows, int64_t count, double *sum) {
    double own = 0;
    RSP_TRY(assign_rows(e, runner, rows, count, true));
    for (; e->micro_batch < e->micro_batches.count; e->micro_batch++) {
        RSP_TRY(start_micro_batch(e, runner));
        predictions made;
        RSP_TRY(runner_predict(runner, &made));
        for (int64_t i = 0; i < made.count; i++) own -= made.logprobs[i];
    }
    RSP_TRY(sharded_model_wait(&e->model));
    RSP_TRY(rsp_all_reduce(e->group, &own, 1));
    *sum += own;
    return RSP_OK;
}
