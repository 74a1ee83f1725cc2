/* Declares the engine: one rank's part of a model, which turns a step's rows into the loss and its gradients.
 * Consecutive ranks form a replica and split its rows. The model's state is sharded over the ranks of all
 * replicas. */
#ifndef APP_ENGINE_ENGINE_H
#define APP_ENGINE_ENGINE_H

#include "engine/micro_batches.h"
#include "engine/runner.h"
#include "model/source_model.h"

typedef struct engine_settings {
    const source_model *source;
    bool skips_initial_weights; /* because a checkpoint will give them */
    int replicas;
    bool has_dropout; /* in engine_step, as the config says */
    device_settings device;
    runner_settings rows;
    rsp_objective objective;
} engine_settings;

typedef struct engine {
    const engine_settings *settings;
    rsp_group *group, *replica_group;
    int replica;
    device *device;
    step_totals *totals; /* on the device */
    sharded_model model;
    row_runner runner;
    micro_batches micro_batches;
    int64_t micro_batch; /* that is running */
} engine;

/* Refuses settings that the planner or the kernels would refuse, before any weight is read. */
rsp_status engine_check(const engine_settings *settings, int cp);

/* Collective. It keeps the pointer to the settings. Free `e`, also after a failure. */
rsp_status engine_init(engine *e, rsp_group *group, const engine_settings *settings);
void engine_free(engine *e);

typedef struct step_result {
    int64_t rows, tokens, targets;
    rsp_metrics metrics;
    double gradient_norm;
    double flops;            /* useful FLOPs of all ranks, without recomputation or masked pairs */
    document worst_record;   /* the record of this rank's loss term with the largest gradient */
    double largest_gradient; /* that gradient's size */
} step_result;

/* Collective. Runs forward and backward on all the rows, and leaves the gradients in the model's shards. The
 * host waits for the device once, at the end. */
rsp_status engine_step(engine *e, int64_t step, const row *rows, int64_t count, step_result *result);

/* Collective. Adds the cross-entropy of the rows' targets to `*sum`. `runner` must use the engine's model. */
rsp_status engine_evaluate(engine *e, row_runner *runner, const row *rows, int64_t count, double *sum);

/* Converts progress within the current micro-batch into progress through the whole step or evaluation, both
 * from 0 to 1. */
static inline double engine_progress(const engine *e, double in_micro_batch) {
    return ((double)e->micro_batch + in_micro_batch) / (double)e->micro_batches.count;
}

#endif
