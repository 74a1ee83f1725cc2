/* The values that a run starts from: a folder's, or random ones. Any part of a tensor can be had alone. */
#ifndef APP_MODEL_FIRST_WEIGHTS_H
#define APP_MODEL_FIRST_WEIGHTS_H

#include "io/model_folder.h"
#include "model/parameters.h"

typedef struct first_weights {
    const model_config *config;
    const weights *stored; /* NULL for random ones */
    int64_t seed;
} first_weights;

/* Fails unless the stored weights are exactly the described tensors, and notes their types. Reads almost
 * nothing. */
rsp_status first_weights_check(const first_weights *from, parameters *all);

/* Random values are drawn as transformers draws them, and depend only on the seed, the tensor's name and
 * their place in it. */
rsp_status first_weights_read(const first_weights *from, const named_tensor *tensor, rsp_range part,
                              float *values);

#endif
