/* Declares the memory plan: what a rank will need, and what it may use. */
#ifndef APP_ENGINE_MEMORY_H
#define APP_ENGINE_MEMORY_H

#include "engine/engine.h"
#include "launch/launch.h"

typedef enum recomputation { RECOMPUTE_AUTO, RECOMPUTE_ON, RECOMPUTE_OFF } recomputation;

typedef enum memory_part {
    MODEL_STATE,
    OPTIMIZER_STATE,
    GATHERED_UNITS,
    ACTIVATIONS,
    ATTENTION_BUFFERS,
    LOSS_CHUNK,
    EVALUATION,
    OVERHEAD,
    MEMORY_PARTS
} memory_part;

/* The caller sets the first five fields. */
typedef struct memory_plan {
    engine_settings *engine;
    runner_settings *evaluation; /* may be NULL */
    recomputation wanted;
    int64_t most_bytes;  /* the user's limit for a rank, or 0 */
    int64_t order_bytes; /* of an epoch's shuffled order */

    /* In bytes, for one rank. */
    int64_t parts[MEMORY_PARTS], total, allowed;
    const char *limit; /* what sets `allowed` */
    int64_t given_budget, launched_cp;
} memory_plan;

/* Sets each runner's `attention_bytes` and key budget, and its `keep` unless the engine saves no
 * activations. */
void memory_plan_make(memory_plan *plan, const launch *l);

/* Fails if the run does not fit, saying which degree would. */
rsp_status memory_plan_check(const memory_plan *plan, const launch *l);

void memory_plan_print(const memory_plan *plan, const launch *l);

#endif
