/* A model's config.json, as far as it decides the mathematics. */
#ifndef APP_MODEL_CONFIG_H
#define APP_MODEL_CONFIG_H

#include <ringspan/plan.h>

#include "model/rope.h"

enum { MOST_LAYERS = 1 << 12 };

typedef enum activation { SWIGLU, GELU, GELU_TANH } activation;
typedef enum qk_norm { QK_NORM_NONE, QK_NORM_BY_HEAD, QK_NORM_WHOLE } qk_norm;

/* What a layer's queries see of their document. */
typedef enum reach { REACH_ALL, REACH_WINDOW, REACHES } reach;

/* Where dropout may act: on the embeddings, on attention's weights, and on what each branch adds to the
 * stream. */
typedef enum dropout_site {
    DROP_EMBEDDING,
    DROP_ATTENTION,
    DROP_ATTENTION_OUT,
    DROP_MLP_OUT,
    DROPOUT_SITES
} dropout_site;

typedef struct model_config {
    const struct architecture *architecture;
    int64_t layers, hidden, intermediate, vocabulary;
    int64_t heads, kv_heads, head_dim;
    int64_t max_positions;
    int64_t pad_token; /* as in transformers, looking it up gives its embedding no gradient; -1 for none */
    double norm_epsilon, initial_deviation;
    bool tied_head, qkv_bias, attention_bias /* of all four projections */, mlp_bias;

    bool layer_norm;   /* centred and with a bias, in place of RMSNorm */
    bool norms_after;  /* of each branch's output, in place of its input */
    bool side_by_side; /* the MLP reads the layer's input, not attention's result */
    qk_norm qk_norm;
    activation activation;
    bool scales_by_head_dim, scales_by_layer; /* the scores */
    float dropout[DROPOUT_SITES];             /* probabilities */

    rope_frequencies rope; /* without any, positions have an embedding */
    int64_t window;        /* counts the token itself */
    bool uses_window;
    int64_t first_windowed_layer;
    uint8_t reach_of_layer[MOST_LAYERS];
} model_config;

/* A setting that would change the mathematics, and that the decoder lacks, is refused by name. `path` is for
 * messages. */
rsp_status config_read(json *root, const char *path, model_config *config);

/* Lists on standard error the settings that transformers' class does not read either. */
void config_print_unused(json *root, const char *path, const model_config *config);

/* Only the heads, of any architecture. */
rsp_status config_read_shape(const char *folder, rsp_shape *shape);

/* The same for two configs that compute the same. */
uint64_t config_hash(const model_config *config);

static inline rsp_shape config_shape(const model_config *config) {
    return (rsp_shape){config->heads, config->kv_heads, config->head_dim, config->head_dim, RSP_F32};
}

static inline bool config_embeds_positions(const model_config *config) { return config->rope.count == 0; }

static inline bool config_has_dropout(const model_config *config) {
    for (dropout_site site = 0; site < DROPOUT_SITES; site++)
        if (config->dropout[site] > 0) return true;
    return false;
}

/* Of the MLP's first product. */
static inline int64_t config_up_width(const model_config *config) {
    return (config->activation == SWIGLU ? 2 : 1) * config->intermediate;
}

#endif
