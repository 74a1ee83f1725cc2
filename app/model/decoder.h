/* The decoder, forward and backward, on one rank's shard of a row. It talks to other ranks in attention, and
 * to fetch weights and hand in their gradients. All ranks of all replicas run it in step. */
#ifndef APP_MODEL_DECODER_H
#define APP_MODEL_DECODER_H

#include <ringspan/attention.h>
#include <ringspan/logprobs.h>

#include "io/timeline.h"
#include "model/layer.h"

/* Positions and targets were made on the whole row. */
typedef struct shard {
    const rsp_plan *plans[REACHES]; /* those that the layers have */
    int64_t tokens;
    const int32_t *ids;
    const int64_t *positions;
    rsp_predictions predictions; /* but for the model's part */
    row_dropout dropout;
} shard;

/* Who follows a pass. All may be NULL. */
typedef struct watcher {
    timeline *phases;
    /* Called before each layer's attention, where the ranks meet anyway. It fails on all ranks or on none. */
    rsp_status (*at_layer)(void *context, int64_t layer, bool backward);
    void *context;
} watcher;

typedef struct decoder {
    const model_config *config;
    sharded_model *model;
    rsp_attention *attention;
    activations memory;
    rsp_cpu *cpu; /* attention's */
    rsp_head *head;
    watcher watcher;
    bool is_called_off; /* the watcher has ended a pass */
} decoder;

/* For shards of up to `tokens`. Free `d`, also after a failure. */
rsp_status decoder_init(decoder *d, const model_config *config, sharded_model *model,
                        rsp_attention *attention, int64_t tokens, keeping keep);
void decoder_free(decoder *d);

/* All but the head. One or both of the next two follow. */
rsp_status decoder_forward(decoder *d, const shard *s);

/* Writes each target's log-prob and entropy. */
rsp_status decoder_predict(decoder *d, const shard *s, float *logprobs, float *entropy);

/* Runs the head under this loss and then the backward pass, which adds to the parameters' gradients. */
rsp_status decoder_backward(decoder *d, const shard *s, const rsp_fused_loss *loss);

/* Of forward plus backward on a row, which has so many pairs under each reach. */
double decoder_flops(const model_config *c, int64_t tokens, int64_t targets, const int64_t pairs[REACHES]);

#endif
