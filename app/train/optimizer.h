/* PyTorch's AdamW and clipping, with transformers' schedules. A rank keeps moments only for its slices. */
#ifndef APP_TRAIN_OPTIMIZER_H
#define APP_TRAIN_OPTIMIZER_H

#include "model/sharded_model.h"

typedef enum schedule { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE } schedule;

typedef struct optimizer_settings {
    double lr, beta1, beta2, epsilon, weight_decay, max_gradient_norm;
    schedule schedule;
    int64_t warmup_steps, steps;
} optimizer_settings;

typedef struct optimizer {
    optimizer_settings settings;
    float *first, *second; /* the moments, as arrays of slices */
} optimizer;

/* Free `o`, also after a failure. */
rsp_status optimizer_init(optimizer *o, const optimizer_settings *settings, const sharded_model *model);
void optimizer_free(optimizer *o);

/* Steps count from 1. */
double optimizer_rate(const optimizer_settings *settings, int64_t step);

/* Updates this rank's slices. */
void optimizer_update(optimizer *o, sharded_model *model, int64_t step, double gradient_norm);

#endif
