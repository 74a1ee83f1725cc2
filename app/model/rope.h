/* Declares rotary position embeddings: a config gives frequencies, and those give each token's angles. */
#ifndef APP_MODEL_ROPE_H
#define APP_MODEL_ROPE_H

#include <ringspan/cpu.h>
#include <ringspan/limits.h>
#include <ringspan/tensor.h>

#include "formats/json.h"

typedef struct rope_frequencies {
    int64_t count;                             /* half of the rotated part of a head; 0 without RoPE */
    double per_position[RSP_MAX_HEAD_DIM / 2]; /* in radians */
    double amplitude;                          /* YaRN also scales cosines and sines */
} rope_frequencies;

/* How an architecture's config names RoPE's base and the rotated share of a head, outside rope_parameters. */
typedef struct rope_spelling {
    const char *theta, *share; /* without a name for the share, it must be 1 */
    double default_share;
} rope_spelling;

rsp_status rope_read(json *config, const rope_spelling *spelling, int64_t head_dim, int64_t max_positions,
                     rope_frequencies *rope);

/* The object that holds RoPE's kind: rope_scaling or rope_parameters. NULL if there is none. */
json *rope_object(json *config);

/* Writes [tokens, 2, count]: a token's cosines, then its sines. Angles are taken in double precision,
 * because at position 131,072 a float is a hundredth of a radian coarse. */
void rope_fill_table(rsp_cpu *cpu, const rope_frequencies *rope, const int64_t *positions, int64_t tokens,
                     float *table);

#endif
