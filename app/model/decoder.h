/* The decoder, forward and backward, on one rank's shard of a row. Only attention talks to other ranks. */
#ifndef APP_MODEL_DECODER_H
#define APP_MODEL_DECODER_H

#include <ringspan/attention.h>

#include "io/timeline.h"
#include "loss/head.h"
#include "model/activations.h"
#include "model/parameters.h"

/* Positions and targets were made on the whole row. */
typedef struct shard {
    const rsp_plan *plan;
    int64_t tokens;
    const int32_t *ids;
    const int64_t *positions;
    rsp_predictions predictions; /* but for the model's part */
} shard;

typedef struct decoder {
    const model_config *config;
    parameters *parameters;
    rsp_attention *attention;
    rsp_cpu *cpu;
    const layer_kernels *kernels;
    activations memory;
    rsp_head head;
    timeline *phases; /* may be NULL */
} decoder;

/* For shards of up to `tokens`. Free `d`, also after a failure. */
rsp_status decoder_init(decoder *d, const model_config *config, parameters *all, rsp_attention *attention,
                        int64_t tokens, keeping keep);
void decoder_free(decoder *d);

/* Collective: all but the head. One or both of the next two follow. */
rsp_status decoder_forward(decoder *d, const shard *s);

/* Tells the judge each target's log-prob and entropy. */
rsp_status decoder_predict(decoder *d, const shard *s, rsp_judge *judge, void *context);

/* Collective. The same, and from the judge's answers adds this rank's share to the parameters' gradients. */
rsp_status decoder_backward(decoder *d, const shard *s, rsp_judge *judge, void *context);

/* Of forward plus backward on a row. */
double decoder_flops(const model_config *c, int64_t tokens, int64_t targets, int64_t pairs);

#endif
