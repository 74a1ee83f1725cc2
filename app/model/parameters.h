/* Declares where a model's parameters lie. As in FSDP, each unit is one flat buffer, which holds its tensors
 * as their file stores them. The units are the embeddings, each layer without its norms, all norms together
 * and, unless it is tied, the head. Norms are apart because they stay in fp32 on a GPU: rounded, their
 * weights near 1 would add up to half to the gradients' error. */
#ifndef APP_MODEL_PARAMETERS_H
#define APP_MODEL_PARAMETERS_H

#include "base/range.h"
#include "formats/safetensors.h"
#include "model/config.h"

typedef struct unit {
    int64_t count;
    rsp_range slots[SLOTS]; /* those of norms lie in the norms' unit */
} unit;

typedef struct named_tensor {
    char name[80];
    tensor_shape shape;
    rsp_type stored_type;
    bool is_bias;
    slot slot;
    int64_t unit, offset, count;
} named_tensor;

typedef struct parameters {
    RSP_LIST(unit) units;
    RSP_LIST(named_tensor) tensors;
    int64_t count, norms_unit;
} parameters;

enum { EMBEDDING_UNIT = 0 };
static inline int64_t layer_unit(int64_t layer) { return layer + 1; }
static inline int64_t head_unit(const model_config *c) {
    return c->tied_head ? EMBEDDING_UNIT : layer_unit(c->layers) + 1;
}

static inline bool is_of_norm(slot place) {
    slot weight = place - place % 2;
    return weight == ATTENTION_NORM || weight == QUERY_NORM || weight == KEY_NORM || weight == MLP_NORM ||
           weight == FINAL_NORM;
}

/* Free `all`, also after a failure. */
rsp_status parameters_describe(const model_config *config, parameters *all);
void parameters_free(parameters *all);

/* Removes the head, which leaves the parameters of the same model with a tied head. */
void parameters_drop_head(parameters *all);

#endif
