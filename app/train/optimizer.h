/* PyTorch's AdamW and clipping, with transformers' schedules. A rank keeps moments only for its slices. */
#ifndef APP_TRAIN_OPTIMIZER_H
#define APP_TRAIN_OPTIMIZER_H

#include "train/learner.h"

typedef enum schedule { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE } schedule;

typedef struct optimizer_settings {
    double lr, beta1, beta2, epsilon, weight_decay, max_gradient_norm;
    schedule schedule;
    int64_t warmup_steps, steps;
} optimizer_settings;

typedef struct optimizer {
    optimizer_settings settings;
    float *first, *second; /* the moments of all slices, unit after unit */
} optimizer;

/* Free `o`, also after a failure. */
rsp_status optimizer_init(optimizer *o, const optimizer_settings *settings, const learner *l);
void optimizer_free(optimizer *o);

/* Steps count from 1. */
double optimizer_rate(const optimizer_settings *settings, int64_t step);

/* Collective. Updates this rank's slices, and shares them. */
rsp_status optimizer_update(optimizer *o, learner *l, int64_t step, double gradient_norm);

#endif
