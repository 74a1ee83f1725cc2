/* What a rank will need, what it may have, and whether the run fits. */
#ifndef APP_TRAIN_MEMORY_H
#define APP_TRAIN_MEMORY_H

#include "train/launch.h"
#include "train/learner.h"

typedef enum recomputation { RECOMPUTE_AUTO, RECOMPUTE_ON, RECOMPUTE_OFF } recomputation;

typedef enum memory_part {
    MODEL_STATE,
    OPTIMIZER_STATE,
    ACTIVATIONS,
    ATTENTION_BUFFERS,
    LOSS_CHUNK,
    OVERHEAD,
    MEMORY_PARTS
} memory_part;

/* All in bytes, for one rank. */
typedef struct memory_plan {
    int64_t parts[MEMORY_PARTS], total;
    int64_t allowed;
    const char *limit; /* what sets `allowed` */
    int64_t parameter_count, given_budget;
} memory_plan;

/* Sets the learner's `attention_bytes`, key budget and, unless it keeps nothing, `keep`. `most_bytes` is the
 * user's limit for a rank, or 0. */
void memory_plan_make(const launch *l, int64_t parameter_count, recomputation wanted, int64_t most_bytes,
                      learner_settings *settings, memory_plan *plan);

/* Fails if the run does not fit, saying which degree would. */
rsp_status memory_plan_check(const memory_plan *plan, const launch *l, const learner_settings *settings,
                             recomputation wanted);

void memory_plan_print(const memory_plan *plan, const launch *l, const learner_settings *settings);

#endif
