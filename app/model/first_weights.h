/* The values that a run starts from: a folder's with any adapter merged in, or random ones. Any part of a
 * tensor can be had alone. */
#ifndef APP_MODEL_FIRST_WEIGHTS_H
#define APP_MODEL_FIRST_WEIGHTS_H

#include "model/adapter.h"

typedef struct first_weights {
    const model_config *config;
    const parameters *all;
    adapted_tensor *tensors; /* in the order of `all`'s; NULL for random ones */
    int64_t count, seed;
} first_weights;

/* Both describe the parameters in `all`, and keep the pointers. Free `all` and `w`, also after a failure. */

/* Values are drawn as transformers draws them, and depend only on the seed, the tensor's name and their place
 * in it. */
rsp_status first_weights_random(first_weights *w, const model_config *config, int64_t seed, parameters *all);

/* Fails unless the stored weights are exactly the described tensors, and notes their types. As in
 * transformers, a head that differs from the embedding is not tied to it, whatever the config said. `changes`
 * may be NULL. */
rsp_status first_weights_stored(first_weights *w, model_config *config, const weights *stored,
                                const adapter *changes, parameters *all);

void first_weights_free(first_weights *w);

rsp_status first_weights_read(const first_weights *from, const named_tensor *tensor, rsp_range part,
                              float *values);

#endif
