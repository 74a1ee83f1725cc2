/* Declares a model's config: the part of config.json that decides the mathematics. */
#ifndef APP_MODEL_CONFIG_H
#define APP_MODEL_CONFIG_H

#include <ringspan/plan.h>

#include "model/rope.h"

enum { MOST_LAYERS = 1 << 12 };

typedef enum qk_norm { QK_NORM_NONE, QK_NORM_BY_HEAD, QK_NORM_WHOLE } qk_norm;

/* Which keys of their document a layer's queries see. */
typedef enum mask_kind { MASK_CAUSAL, MASK_WINDOW, MASK_KINDS } mask_kind;

/* Where dropout may act: on the embeddings, on the attention weights, and on what each branch adds to the
 * residual stream. */
typedef enum dropout_site {
    DROP_EMBEDDING,
    DROP_ATTENTION,
    DROP_ATTENTION_OUT,
    DROP_MLP_OUT,
    DROPOUT_SITES
} dropout_site;

/* The role of a tensor in the model. A weight's bias is the slot after it. */
typedef enum slot {
    EMBEDDING,
    POSITION_EMBEDDING,
    ATTENTION_NORM,
    ATTENTION_NORM_BIAS,
    QKV,
    QKV_BIAS,
    QUERY_NORM,
    QUERY_NORM_BIAS,
    KEY_NORM,
    KEY_NORM_BIAS,
    ATTENTION_OUT,
    ATTENTION_OUT_BIAS,
    MLP_NORM,
    MLP_NORM_BIAS,
    UP, /* with a gate, the gate comes first */
    UP_BIAS,
    DOWN,
    DOWN_BIAS,
    FINAL_NORM,
    FINAL_NORM_BIAS,
    HEAD,
    SLOTS,
} slot;

typedef struct model_config {
    const struct architecture *architecture;
    int64_t layers, hidden, intermediate, vocabulary;
    int64_t heads, kv_heads, head_dim;
    int64_t max_positions;
    int64_t pad_token; /* as in transformers, looking it up gives its embedding no gradient; -1 for none */
    double norm_epsilon, initial_deviation;
    bool tied_head, qkv_bias, attention_bias /* of all four projections */, mlp_bias;

    bool layer_norm;        /* centred and with a bias, in place of RMSNorm */
    bool norms_after;       /* of each branch's output, in place of its input */
    bool parallel_residual; /* the MLP reads the layer's input, not attention's result */
    qk_norm qk_norm;
    activation activation;
    bool scales_by_head_dim, scales_by_layer; /* the scores */
    float dropout[DROPOUT_SITES];             /* probabilities */

    rope_frequencies rope; /* without RoPE, positions have an embedding */
    int64_t window;        /* counts the token itself */
    bool uses_window;
    int64_t first_windowed_layer;
    uint8_t mask_of_layer[MOST_LAYERS];
} model_config;

static inline rsp_shape config_shape(const model_config *config, rsp_type type) {
    return (rsp_shape){config->heads, config->kv_heads, config->head_dim, config->head_dim, type};
}

static inline bool config_embeds_positions(const model_config *config) { return config->rope.count == 0; }

static inline bool config_has_dropout(const model_config *config) {
    for (dropout_site site = 0; site < DROPOUT_SITES; site++)
        if (config->dropout[site] > 0) return true;
    return false;
}

/* The output width of the MLP's first GEMM. */
static inline int64_t config_up_width(const model_config *config) {
    return (config->activation == SWIGLU ? 2 : 1) * config->intermediate;
}

#endif
