/* Declares where a model's parameters lie. As in FSDP, each unit is one flat buffer, which holds its tensors
 * as their file stores them. The units are the embeddings, each layer, the final norm and, unless it is tied,
 * the head. */
#ifndef APP_MODEL_PARAMETERS_H
#define APP_MODEL_PARAMETERS_H

#include "base/range.h"
#include "formats/safetensors.h"
#include "model/config.h"

typedef struct unit {
    int64_t count;
    rsp_range slots[SLOTS];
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
    int64_t count;
} parameters;

enum { EMBEDDING_UNIT = 0 };
static inline int64_t layer_unit(int64_t layer) { return layer + 1; }
static inline int64_t final_norm_unit(const model_config *c) { return layer_unit(c->layers); }
static inline int64_t head_unit(const model_config *c) {
    return c->tied_head ? EMBEDDING_UNIT : final_norm_unit(c) + 1;
}

/* Free `all`, also after a failure. */
rsp_status parameters_describe(const model_config *config, parameters *all);
void parameters_free(parameters *all);

/* Removes the head, which leaves the parameters of the same model with a tied head. */
void parameters_drop_head(parameters *all);

#endif
