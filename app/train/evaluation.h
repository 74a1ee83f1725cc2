/* The cross-entropy on held-out data. It has rows and activations of its own, so training changes by no bit.
 */
#ifndef APP_TRAIN_EVALUATION_H
#define APP_TRAIN_EVALUATION_H

#include "train/learner.h"

typedef struct evaluation {
    learner *learner;
    packer rows;
    row_runner runner;
} evaluation;

typedef struct evaluation_result {
    double loss;
    int64_t targets;
} evaluation_result;

/* Free `e`, also after a failure. */
rsp_status evaluation_init(evaluation *e, learner *l, const inventory *data, const runner_settings *settings);
void evaluation_free(evaluation *e);

/* Collective. A failure leaves `result` as it is. */
rsp_status evaluation_run(evaluation *e, evaluation_result *result);

/* How far it is, from 0 to 1, when its pass has come to a layer. */
double evaluation_progress(const evaluation *e, int64_t layer);

#endif
