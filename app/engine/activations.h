/* Declares the decoder's working memory for one shard: a single allocation, sized before the first step. */
#ifndef APP_ENGINE_ACTIVATIONS_H
#define APP_ENGINE_ACTIVATIONS_H

#include "engine/kernels.h"
#include "model/config.h"

enum { MLP_TILE_TOKENS = 1536 };

typedef enum keep_mode { KEEP_ALL, KEEP_FOR_RECOMPUTING, KEEP_NOTHING /* there is no backward */ } keep_mode;

/* What a layer saves for backward. With recomputation a layer owns only the first three, which is enough
 * never to compute attention twice. All layers then share the rest, and `up` is one tile. */
typedef struct saved_activations {
    matrix input, attended, lse;
    matrix qkv, qk;    /* as projected, and as attention reads them: one matrix unless there is a QK norm */
    matrix middle, up; /* `middle` is the residual stream between attention and the MLP */
    matrix attention_branch, mlp_branch; /* before their norms, where those come after */
} saved_activations;

typedef struct activations {
    bool recompute;
    saved_activations *layers; /* and one more, whose input is the last layer's output */
    matrix angles;             /* RoPE's, for all layers */
    matrix d_stream;           /* the gradient of the residual stream */
    matrix normed, d_normed, d_attended, d_qkv, d_qk;
    matrix inner; /* a tile */
    float *memory;
} activations;

int64_t activations_bytes(const model_config *config, int64_t tokens, keep_mode keep);

/* Free `a`, also after a failure. */
rsp_status activations_init(activations *a, const model_config *config, int64_t tokens, keep_mode keep);
void activations_free(activations *a);

#endif
