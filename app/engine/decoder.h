/* Declares the decoder, forward and backward, on one rank's shard of a row. It communicates in attention, to
 * gather weights and to reduce their gradients. All ranks of all replicas run it in lockstep. */
#ifndef APP_ENGINE_DECODER_H
#define APP_ENGINE_DECODER_H

#include "engine/layer.h"
#include "engine/timeline.h"

/* One rank's shard of a row. Positions and targets were computed on the whole row. All of it is the host's.
 */
typedef struct shard {
    const rsp_plan *plans[MASK_KINDS]; /* one for each kind of mask that the layers use */
    int64_t tokens;
    const int64_t *ids, *positions;
    const rsp_terms *terms;
    const int64_t *targets; /* by term */
    double temperature;
    row_dropout dropout;
} shard;

/* Callbacks that follow the progress of a pass. Any of them may be NULL. */
typedef struct decoder_hooks {
    timeline *phases;
    /* Called before each layer's attention, where the ranks synchronize anyway. It must fail on all ranks or
     * on none. */
    rsp_status (*at_layer)(void *context, int64_t layer, bool backward);
    void *context;
} decoder_hooks;

typedef struct decoder {
    const model_config *config;
    sharded_model *model;
    device *device; /* the model's */
    activations memory;
    decoder_hooks hooks;
    bool is_cancelled; /* a hook has ended the pass */
} decoder;

/* Allocates for shards of up to `tokens`. Free `d`, also after a failure. */
rsp_status decoder_init(decoder *d, const model_config *config, sharded_model *model, int64_t tokens,
                        activation_plan plan);
void decoder_free(decoder *d);

/* Collective over the replica. Gives the device the shard's plans and terms, until its end_row. */
rsp_status decoder_start_row(decoder *d, const shard *s);

/* Runs everything but the head. One or both of the next two functions follow it. */
rsp_status decoder_forward(decoder *d, const shard *s);

/* Writes each target's log-prob and entropy. */
rsp_status decoder_predict(decoder *d, const shard *s, float *logprobs, float *entropy);

/* Runs the head under this loss and then the backward pass, which adds to the parameters' gradients. */
rsp_status decoder_backward(decoder *d, const shard *s, const rsp_fused_loss *loss);

/* The FLOPs of forward plus backward on a row, given its (query, key) pairs under each kind of mask. */
double decoder_flops(const model_config *c, int64_t tokens, int64_t targets, const int64_t pairs[MASK_KINDS]);

#endif
