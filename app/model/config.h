/* A model's config.json, as far as it decides the mathematics. */
#ifndef APP_MODEL_CONFIG_H
#define APP_MODEL_CONFIG_H

#include <ringspan/plan.h>

#include "model/rope.h"

typedef struct model_config {
    int64_t layers, hidden, intermediate, vocabulary;
    int64_t heads, kv_heads, head_dim;
    int64_t max_positions;
    int64_t pad_token; /* as in transformers, looking it up gives its embedding no gradient; -1 for none */
    double norm_epsilon;
    bool tied_head, attention_bias, mlp_bias;
    rope_frequencies rope;
} model_config;

/* A setting that would change the mathematics, and that the decoder lacks, is refused by name.
 * With `notes`, settings that are unknown are listed on standard error. */
rsp_status config_read(const char *folder, bool notes, model_config *config);

/* Only the heads, of any architecture. */
rsp_status config_read_shape(const char *folder, rsp_shape *shape);

static inline rsp_shape config_shape(const model_config *config) {
    return (rsp_shape){config->heads, config->kv_heads, config->head_dim, config->head_dim, RSP_F32};
}

#endif
