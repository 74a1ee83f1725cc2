/* The decoder's working memory for one row's shard: one allocation, sized before the first step. */
#ifndef APP_MODEL_ACTIVATIONS_H
#define APP_MODEL_ACTIVATIONS_H

#include "model/config.h"
#include "model/layers.h"

enum { MLP_TILE_TOKENS = 1536 };

typedef enum keeping { KEEP_ALL, KEEP_FOR_RECOMPUTING, KEEP_NOTHING /* there is no backward */ } keeping;

/* What a layer keeps for backward. With recomputation only the first three are its own, so that attention is
 * never computed twice: all layers share the rest, and `up` is one tile. */
typedef struct kept {
    table input, attended, lse;
    table qkv, qk;    /* as projected, and as attention reads them: the same table unless they have a norm */
    table middle, up; /* `middle` is the stream between attention and the MLP */
    table attention_branch, mlp_branch; /* before their norms, where those come after */
} kept;

typedef struct activations {
    bool recompute;
    kept *layers;   /* and one more, whose input is the last layer's output */
    table angles;   /* RoPE's, for all layers */
    table d_stream; /* the gradient of the residual stream */
    table normed, d_normed, d_attended, d_qkv, d_qk;
    table inner; /* a tile */
    float *memory;
} activations;

int64_t activations_bytes(const model_config *config, int64_t tokens, keeping keep);

/* Free `a`, also after a failure. */
rsp_status activations_init(activations *a, const model_config *config, int64_t tokens, keeping keep);
void activations_free(activations *a);

#endif
