/* One rank's copy of a model, which turns a step's rows into the loss and its gradients. */
#ifndef APP_TRAIN_LEARNER_H
#define APP_TRAIN_LEARNER_H

#include "comm/group.h"
#include "train/row_loss.h"

typedef struct learner_settings {
    const model_config *config;
    const weights *weights;
    splitting splitting;
    rsp_attention_options kernels;
    int64_t most_row_tokens, attention_bytes;
    keeping keep;
    rsp_objective objective;
    double temperature;
} learner_settings;

typedef struct learner {
    rsp_group *group;
    rsp_attention *attention;
    parameters parameters;
    decoder decoder;
    sharder sharder;
    row_loss loss;
    rsp_objective objective;
    double temperature;
    float *room; /* for summing gradients */
} learner;

enum { LEARNER_ROOM_FLOATS = 1 << 19 };

/* Refuses, before any weight is read, settings that the planner or the kernels would. */
rsp_status learner_check(const learner_settings *settings, int degree);

/* Collective. `phases` may be NULL. Free `l`, also after a failure. */
rsp_status learner_init(learner *l, rsp_group *group, const learner_settings *settings, timeline *phases);
void learner_free(learner *l);

/* The part of a unit whose gradient ends up on this rank, and that it updates. */
static inline rsp_range learner_slice(const learner *l, const unit *u) {
    return (rsp_range){rsp_cut(u->count, l->group->degree, l->group->rank),
                       rsp_cut(u->count, l->group->degree, l->group->rank + 1)};
}

/* Collective. Cuts the row as sharder_cut does, and runs all but the head. */
rsp_status learner_forward(learner *l, const dataset *data, const int32_t *labels, const row *whole,
                           shard *own);

typedef struct step_result {
    int64_t tokens, targets;
    rsp_metrics metrics;
    double gradient_norm;
    double flops; /* useful ones, of all ranks: neither recomputation nor masked pairs count */
} step_result;

/* Collective. The loss is reduced over all the rows. Leaves its gradient in this rank's slices. */
rsp_status learner_step(learner *l, const dataset *data, const row *rows, int64_t count, step_result *result);

/* Collective. Gives every rank every slice of the values, or of the gradients. */
rsp_status learner_share(learner *l, bool gradients);

#endif
