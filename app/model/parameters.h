/* A model's parameters, as one flat buffer for each unit: the embedding, each layer, and what follows the
 * last. Model code reaches a unit only between acquire and release, and the optimizer only a rank's slice of
 * it. */
#ifndef APP_MODEL_PARAMETERS_H
#define APP_MODEL_PARAMETERS_H

#include "io/model_folder.h"
#include "model/config.h"

/* What a unit may hold. Matrices are [outputs, inputs], and those that read one input lie behind each other.
 */
typedef enum slot {
    EMBEDDING,
    ATTENTION_NORM,
    QKV,
    QKV_BIAS,
    ATTENTION_OUT,
    ATTENTION_OUT_BIAS,
    MLP_NORM,
    GATE_UP,
    GATE_UP_BIAS,
    DOWN,
    DOWN_BIAS,
    FINAL_NORM,
    HEAD,
    SLOTS,
} slot;

/* NULL for what the unit lacks. Backward adds to the gradients. */
typedef struct unit_view {
    const float *value[SLOTS];
    float *gradient[SLOTS];
} unit_view;

typedef struct unit {
    int64_t count;
    float *values, *gradients;
    unit_view view, lent; /* `lent` is all NULL outside acquire and release */
} unit;

typedef struct named_tensor {
    char name[64];
    tensor_shape shape;
    rsp_type stored_type;
    slot slot;
    int64_t unit, offset, count;
} named_tensor;

typedef struct parameters {
    RSP_LIST(unit) units;
    RSP_LIST(named_tensor) tensors;
} parameters;

static inline int64_t layer_unit(int64_t layer) { return layer + 1; }
enum { EMBEDDING_UNIT = 0 };

/* Lists the units and tensors, and allocates no values. Free `all`, also after a failure. */
rsp_status parameters_describe(const model_config *config, parameters *all);
void parameters_free(parameters *all);
int64_t parameters_count(const parameters *all);

/* Fails unless the weights are exactly the described tensors. Reads almost nothing. */
rsp_status parameters_check(const parameters *all, const weights *stored);

/* Allocates and reads the values. Gradients start as zeros. */
rsp_status parameters_load(parameters *all, const weights *stored, bool with_gradients);

const unit_view *parameters_acquire(parameters *all, int64_t index);
void parameters_release(parameters *all, int64_t index);

enum { AS_STORED = -1 };

/* Lists values or gradients for writing, in a type or AS_STORED. Free `*tensors`. */
rsp_status parameters_to_write(const parameters *all, bool gradients, int type, tensor_to_write **tensors);

#endif
