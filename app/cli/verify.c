/* Implements `ringspan verify`: it runs one row of random tokens in uneven documents, split and unsplit, and
 * compares the results. The unsplit run is always the CPU's, so it checks a GPU's kernels too. */
#include <math.h>

#include "cli/commands.h"
#include "engine/shards.h"
#include "os/message.h"

/* By device. Rounding stays below them, and a wrong mask or sum goes above. */
static const struct tolerance {
    double loss, gradient;
} TOLERANCES[] = {[DEVICE_CPU] = {1e-3, 1e-3}, [DEVICE_CUDA] = {2e-3, 0.25}};

typedef struct check {
    engine_settings split, whole;
    packer rows;
} check;

static rsp_status make_row(inputs *in, check *c, int64_t tokens, int64_t seed) {
    const int64_t lengths[] = {tokens / 7, 1, tokens - tokens / 5 - tokens / 7 - 1, tokens / 5};
    int32_t *ids;
    corpus *data;
    RSP_TRY(source_model_check_length(&in->model, lengths[2], "--tokens"));
    RSP_TRY(RSP_NEW(ids, tokens));
    for (int64_t i = 0; i < tokens; i++)
        ids[i] = (int32_t)(rsp_hash(rsp_hash(0, (uint64_t)seed), (uint64_t)i) %
                           (uint64_t)in->model.config.vocabulary);
    rsp_status status = corpus_of_ids(ids, lengths, RSP_COUNT(lengths), &data);
    free(ids);
    RSP_TRY(status);
    in->data.packing = (packing){.seq_len = tokens, .rows_per_step = 1, .in_order = true};
    RSP_TRY(dataset_add(&in->data, data, 1));
    RSP_TRY(packer_init(&c->rows, &in->data));
    return packer_next_step(&c->rows);
}

typedef struct outcome {
    engine engine;
    step_result result;
} outcome;

static rsp_status run_step(outcome *o, rsp_group *group, const engine_settings *settings, const check *c) {
    RSP_TRY(engine_init(&o->engine, group, settings));
    return engine_step(&o->engine, 1, c->rows.rows.items, 1, &o->result);
}

/* A tensor's error is its largest difference relative to its largest element. A bias is also measured against
 * its weight, since the gradient of a key bias may be nothing but rounding error. */
typedef struct comparison {
    const sharded_model *whole;
    double difference, largest; /* so far in this tensor */
    double most;
    const char *worst;
} comparison;

static rsp_status compare_part(void *context, int64_t index, rsp_range part, float *split) {
    comparison *c = context;
    const named_tensor *tensor = &c->whole->all->tensors.items[index];
    const float *whole = c->whole->gradients + c->whole->starts[tensor->unit] + tensor->offset + part.start;
    if (part.start == 0) c->difference = 0, c->largest = tensor->is_bias ? c->largest : 0;
    for (int64_t i = 0; i < rsp_length(part); i++) {
        c->difference =
            isfinite(split[i] - whole[i]) ? fmax(c->difference, fabs((double)split[i] - whole[i])) : INFINITY;
        if (isfinite(whole[i])) c->largest = fmax(c->largest, fabs((double)whole[i]));
    }
    double share = c->difference > 0 ? c->difference / c->largest : 0;
    if (part.end == tensor->count && (share > c->most || !c->worst)) c->most = share, c->worst = tensor->name;
    return RSP_OK;
}

static rsp_status report(const outcome *split, const outcome *whole, const comparison *c) {
    double split_loss = split->result.metrics.loss, whole_loss = whole->result.metrics.loss;
    double in_loss = fabs(split_loss - whole_loss);
    const row_runner *runner = &split->engine.runner;
    const rsp_plan_summary *plan =
        rsp_plan_summarize(runner->own.plans[runner->decoder.config->mask_of_layer[0]]);
    printf("loss at degree 1: %.7f\nloss at degree %d: %.7f (%s%s)\n", whole_loss,
           rsp_group_degree(split->engine.group), split_loss, STRATEGY_NAMES[plan->strategy],
           split->engine.device->type == RSP_F32 ? "" : ", in bf16 beside the CPU's fp32");
    printf("difference in the loss: %.2e\n", in_loss);
    printf("largest difference in a gradient: %.2e of its tensor's largest element (%s)\n", c->most,
           c->worst);
    struct tolerance most = TOLERANCES[split->engine.settings->device.kind];
    bool has_right_loss = in_loss <= most.loss * fabs(whole_loss);
    if (c->most <= most.gradient && has_right_loss) return puts("ok"), RSP_OK;
    return RSP_FAIL(RSP_SYSTEM, "the split run differs from the unsplit one by more than %g",
                    has_right_loss ? most.gradient : most.loss);
}

static rsp_status run_unsplit(outcome *whole, rsp_group **alone, const check *c) {
    RSP_TRY(rsp_group_alone(alone));
    return run_step(whole, *alone, &c->whole, c);
}

static rsp_status verify_rank(rsp_group *group, void *context) {
    const check *c = context;
    outcome split = {0}, whole = {0};
    comparison compared = {.whole = &whole.engine.model};
    rsp_group *alone = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(run_step(&split, group, &c->split, c));
    RSP_TRY_OR_DONE(ON_ROOT(group, run_unsplit(&whole, &alone, c)));
    RSP_TRY_OR_DONE(
        shards_gather(&split.engine.model, split.engine.model.gradients, compare_part, &compared));
    status = ON_ROOT(group, report(&split, &whole, &compared));
done:
    engine_free(&whole.engine);
    engine_free(&split.engine);
    rsp_group_destroy(alone);
    return status;
}

static rsp_status plan_without_optimizer(const launch *l, engine_settings *settings, memory_plan *plan) {
    *plan = (memory_plan){settings, .recompute = NEVER};
    RSP_TRY(memory_plan_make(plan, l));
    plan->total -= plan->parts[OPTIMIZER_STATE];
    return RSP_OK;
}

/* Rank 0's host also holds the unsplit model. */
static rsp_status check_memory(const launch *l, check *c) {
    launch alone = *l;
    alone.cp = 1, alone.group = NULL, alone.ranks_here = 1;
    c->whole = c->split, c->whole.device.kind = DEVICE_CPU;
    c->whole.rows.splitting = (splitting){RSP_LAYOUT_CONTIGUOUS, RSP_PLAN_DEFAULTS, RSP_F32};
    memory_plan whole, split;
    RSP_TRY(plan_without_optimizer(&alone, &c->whole, &whole));
    RSP_TRY(plan_without_optimizer(l, &c->split, &split));
    *(c->split.device.kind == DEVICE_CPU ? &split.total : &split.on_host) +=
        (whole.total - whole.parts[OVERHEAD]) / l->ranks_here;
    bool fits_device = split.total <= split.allowed.bytes;
    if (fits_device && split.on_host <= split.allowed_on_host.bytes) return RSP_OK;
    memory_limit limit = fits_device ? split.allowed_on_host : split.allowed;
    return RSP_FAIL(RSP_INVALID,
                    "verify holds the model split and once more unsplit, so a rank needs %s, but has "
                    "%s (%s); lower --cp or --tokens",
                    SHOW_BYTES(fits_device ? split.on_host : split.total), SHOW_BYTES(limit.bytes),
                    limit.cause);
}

static rsp_status verify(const options *given, inputs *in, check *c) {
    const launch *l = &in->launch;
    RSP_TRY(inputs_launch(given, VERIFY, in));
    if (l->cp == 1 && given->device == DEVICE_CPU)
        return RSP_FAIL(RSP_INVALID, "verify compares a split run with an unsplit one: give --cp 2 or more");
    RSP_TRY(inputs_open_model(given, VERIFY, in));
    c->split = inputs_for_engine(given, in);
    c->split.rows.most_row_tokens = given->tokens;
    RSP_TRY(rsp_group_agree(l->group, engine_check(&c->split, l->cp)));
    RSP_TRY(rsp_group_agree(l->group, check_memory(l, c)));
    RSP_TRY(rsp_group_agree(l->group, make_row(in, c, given->tokens, given->packing.seed)));
    return launch_run(l, verify_rank, c);
}

rsp_status run_verify(options *given) {
    inputs in = {0};
    check c = {0};
    /* On random tokens, a trained model can amplify bf16's rounding until it is as large as its gradients. */
    if (given->device == DEVICE_CUDA && !options_have(given, "--init")) given->random_init = true;
    rsp_status status = verify(given, &in, &c);
    packer_free(&c.rows);
    inputs_free(&in);
    return status;
}
