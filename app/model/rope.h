/* Declares rotary position embeddings: how a config gives their frequencies. */
#ifndef APP_MODEL_ROPE_H
#define APP_MODEL_ROPE_H

#include <ringspan/limits.h>

#include "device/operands.h"
#include "formats/json.h"

/* How an architecture's config names RoPE's base and the rotated share of a head, outside rope_parameters. */
typedef struct rope_spelling {
    const char *theta, *share; /* without a name for the share, it must be 1 */
    double default_share;
} rope_spelling;

rsp_status rope_read(json *config, const rope_spelling *spelling, int64_t head_dim, int64_t max_positions,
                     rope_frequencies *rope);

/* The object that holds RoPE's kind: rope_scaling or rope_parameters. NULL if there is none. */
json *rope_object(json *config);

#endif
