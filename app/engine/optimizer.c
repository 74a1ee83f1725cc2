/* Computes the learning rate and the constants of each AdamW update. */
#include "engine/optimizer.h"

#include <math.h>

rsp_status optimizer_init(optimizer *o, const optimizer_settings *settings, const sharded_model *model) {
    *o = (optimizer){.settings = settings, .device = model->device};
    RSP_TRY(sharded_model_new_array(model, &o->first));
    return sharded_model_new_array(model, &o->second);
}

void optimizer_free(optimizer *o) {
    if (!o->device) return;
    o->device->release(o->device, o->first);
    o->device->release(o->device, o->second);
}

double optimizer_rate(const optimizer_settings *s, int64_t step) {
    int64_t done = step - 1;
    if (done < s->warmup_steps) return s->lr * (double)done / (double)s->warmup_steps;
    double progress = (double)(done - s->warmup_steps) / (double)(s->steps - s->warmup_steps);
    switch (s->schedule) {
    case SCHEDULE_LINEAR: return s->lr * (1 - progress);
    case SCHEDULE_COSINE: return s->lr * (1 + cos(M_PI * progress)) / 2;
    default: return s->lr;
    }
}

void optimizer_update(optimizer *o, sharded_model *model, int64_t step, double gradient_norm) {
    const optimizer_settings *s = o->settings;
    double rate = optimizer_rate(s, step);
    adamw_step constants = {
        .gradient_scale =
            s->max_gradient_norm > 0 ? (float)fmin(s->max_gradient_norm / (gradient_norm + 1e-6), 1) : 1,
        .beta1 = (float)s->beta1,
        .beta2 = (float)s->beta2,
        .rest1 = (float)(1 - s->beta1),
        .rest2 = (float)(1 - s->beta2),
        .kept = (float)(1 - rate * s->weight_decay),
        .step_size = (float)(rate / (1 - pow(s->beta1, (double)step))),
        .second_scale = (float)(1 / sqrt(1 - pow(s->beta2, (double)step))),
        .epsilon = (float)s->epsilon,
    };
    adamw_arrays arrays = {sharded_model_flat(model, model->values), model->rounded,
                           sharded_model_flat(model, model->gradients), sharded_model_flat(model, o->first),
                           sharded_model_flat(model, o->second)};
    o->device->adamw(o->device, arrays, constants);
}
