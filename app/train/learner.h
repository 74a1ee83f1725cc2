/* One rank's part of a model, which turns a step's rows into the loss and its gradients. Consecutive ranks
 * form a replica and split its rows; the model's state is spread over the ranks of all replicas. */
#ifndef APP_TRAIN_LEARNER_H
#define APP_TRAIN_LEARNER_H

#include "model/first_weights.h"
#include "train/rounds.h"
#include "train/row_runner.h"

typedef struct learner_settings {
    const model_config *config;
    const parameters *parameters;
    const first_weights *weights; /* NULL if a checkpoint will give them */
    int replicas;
    bool drops; /* in learner_step, as the config says */
    int64_t seed;
    rsp_attention_options kernels;
    runner_settings rows;
    rsp_objective objective;
} learner_settings;

typedef struct learner {
    rsp_group *group, *replica_group;
    int replica, replicas;
    rsp_attention *attention;
    sharded_model model;
    row_runner runner;
    rsp_objective objective;
    bool drops;
    int64_t seed;
    rounds rounds;
    int64_t round; /* that is running */
} learner;

/* Refuses, before any weight is read, settings that the planner or the kernels would. */
rsp_status learner_check(const learner_settings *settings, int cp);

/* Collective. Free `l`, also after a failure. */
rsp_status learner_init(learner *l, rsp_group *group, const learner_settings *settings);
void learner_free(learner *l);

typedef struct step_result {
    int64_t rows, tokens, targets;
    rsp_metrics metrics;
    double gradient_norm;
    double flops;      /* useful ones, of all ranks: neither recomputation nor masked pairs count */
    document steepest; /* of this rank's terms, the record of the one with the largest gradient */
    double slope;      /* that gradient's size */
} step_result;

/* Collective. The loss is reduced over all the rows. Leaves its gradient in the model's slices. */
rsp_status learner_step(learner *l, int64_t step, const row *rows, int64_t count, step_result *result);

/* Collective. Adds the cross-entropy of all the rows' targets to `*sum`. `runner` is on the learner's model.
 */
rsp_status learner_evaluate(learner *l, row_runner *runner, const row *rows, int64_t count, double *sum);

/* How far either is with its rows, from 0 to 1, when it is so far with the round that is running. */
static inline double learner_progress(const learner *l, double in_round) {
    return ((double)l->round + in_round) / (double)l->rounds.count;
}

#endif
