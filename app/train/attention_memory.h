/* Attention's buffers depend on the row and on the strategy that `auto` picks for it. The trainer bounds them
 * for every row at once, so that they fall with the degree and never grow during a run. */
#ifndef APP_TRAIN_ATTENTION_MEMORY_H
#define APP_TRAIN_ATTENTION_MEMORY_H

#include <ringspan/plan.h>

/* What a ring takes on shards of `tokens`: the budget of a run that is given none. */
int64_t default_key_budget(rsp_shape shape, int64_t degree, int64_t tokens, bool exact);

/* No plan in fp32 under these options, which have a budget, needs more on shards of up to `tokens`. */
int64_t most_attention_bytes(rsp_shape shape, int64_t degree, int64_t tokens,
                             const rsp_plan_options *options);

#endif
