/* Declares the decoder's working memory for one shard: a single allocation, sized before the first step. */
#ifndef APP_ENGINE_ACTIVATIONS_H
#define APP_ENGINE_ACTIVATIONS_H

#include "device/device.h"
#include "model/config.h"

typedef enum keep_mode { KEEP_ALL, KEEP_FOR_RECOMPUTING, KEEP_NOTHING /* there is no backward */ } keep_mode;

/* What the memory plan has chosen. */
typedef struct activation_plan {
    keep_mode keep;
    rsp_type type;
    int64_t tile_tokens; /* on which the MLP works at a time */
    /* With recomputation, so many first layers keep what they save on the host. They and the next two take
     * turns in two places on the device. The last layer is never one of them. */
    int64_t offloaded_layers;
} activation_plan;

/* What a layer saves for backward. With recomputation a layer owns only the first three, which is enough
 * never to compute attention twice. All layers then share the rest, and `up` is one tile. */
typedef struct saved_activations {
    matrix input, attended, lse;
    matrix qkv, qk;    /* as projected, and as attention reads them: one matrix unless there is a QK norm */
    matrix middle, up; /* `middle` is the residual stream between attention and the MLP */
    matrix attention_branch, mlp_branch; /* before their norms, where those come after */
} saved_activations;

typedef struct activations {
    activation_plan plan;
    saved_activations *layers;  /* and one more, whose input is the last layer's output */
    saved_activations *on_host; /* the first three of each offloaded layer */
    matrix angles;              /* RoPE's, for all layers */
    int64_t *indices;           /* of the tokens in their row, for dropout */
    matrix d_stream;            /* the gradient of the residual stream */
    matrix normed, d_normed, d_attended, d_qkv, d_qk;
    matrix inner; /* a tile */
    void *memory;
} activations;

int64_t activations_bytes(const model_config *config, int64_t tokens, activation_plan plan);
int64_t activations_host_bytes(const model_config *config, int64_t tokens, activation_plan plan);

/* Free `a`, also after a failure. */
rsp_status activations_init(activations *a, device *d, const model_config *config, int64_t tokens,
                            activation_plan plan);
void activations_free(activations *a, device *d);

/* Starts to copy what a layer has saved of so many tokens to the host, or back, if it is offloaded. It first
 * has later work wait for the copy before, whose place on the device is the other one. */
void activations_move(const activations *a, device *d, int64_t layer, int64_t tokens, bool to_host);

#endif
