/* Declares the memory plan: what a rank will need, what it may use, and what it does to fit. */
#ifndef APP_ENGINE_MEMORY_H
#define APP_ENGINE_MEMORY_H

#include "engine/engine.h"
#include "launch/launch.h"

typedef enum wish { IF_NEEDED, ALWAYS, NEVER } wish;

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

/* The MLP's tile. A CPU's stays in the cache, and a GPU's fills it with GEMMs. */
enum { CPU_TILE_TOKENS = 1536, GPU_TILE_TOKENS = 16384, LEAST_GPU_TILE_TOKENS = 1024 };

typedef struct memory_limit {
    int64_t bytes;
    const char *cause;
} memory_limit;

/* The caller sets the first six fields. */
typedef struct memory_plan {
    engine_settings *engine;
    runner_settings *evaluation; /* may be NULL */
    wish recompute, offload;
    int64_t most_bytes;  /* the user's limit for a rank on its device, or 0 */
    int64_t order_bytes; /* of an epoch's shuffled order */

    /* In bytes, for one rank. The host's are apart from the total only beside a GPU. */
    int64_t parts[MEMORY_PARTS], total, on_host;
    memory_limit allowed, allowed_on_host;
    int64_t program_bytes, given_budget, launched_cp;
    rsp_status failure; /* of an estimate, whose figures then mean nothing */
} memory_plan;

/* Sets each runner's `attention_bytes`, key budget and activation plan. One that keeps nothing goes on doing
 * so. */
rsp_status memory_plan_make(memory_plan *plan, const launch *l);

/* Fails if the run does not fit, saying which degree would. */
rsp_status memory_plan_check(const memory_plan *plan, const launch *l);

void memory_plan_print(const memory_plan *plan, const launch *l);

#endif
