/* Declares PyTorch's AdamW and gradient clipping, with transformers' schedules. A rank keeps moments only for
 * its own shards. */
#ifndef APP_ENGINE_OPTIMIZER_H
#define APP_ENGINE_OPTIMIZER_H

#include "engine/sharded_model.h"

typedef enum schedule { SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_COSINE } schedule;

typedef struct optimizer_settings {
    double lr, beta1, beta2, epsilon, weight_decay, max_gradient_norm;
    schedule schedule;
    int64_t warmup_steps, steps;
} optimizer_settings;

typedef struct optimizer {
    const optimizer_settings *settings;
    device *device;
    float *first, *second; /* the moments, sharded like the parameters */
} optimizer;

/* Free `o`, also after a failure. */
rsp_status optimizer_init(optimizer *o, const optimizer_settings *settings, const sharded_model *model);
void optimizer_free(optimizer *o);

/* Steps count from 1. */
double optimizer_rate(const optimizer_settings *settings, int64_t step);

/* Updates this rank's shards. */
void optimizer_update(optimizer *o, sharded_model *model, int64_t step, double gradient_norm);

#endif
