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
    int64_t tokens, term_count;
    const int32_t *ids;
    const int64_t *positions;
    const rsp_term *terms;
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
                        int64_t tokens, bool recompute);
void decoder_free(decoder *d);

/* Collective. Adds this rank's terms to `*loss`, and its share of the gradients to the parameters'. */
rsp_status decoder_learn(decoder *d, const shard *s, double *loss);

/* Of forward plus backward on a row. */
double decoder_flops(const model_config *c, int64_t tokens, int64_t targets, int64_t pairs);

#endif
