/* A rank's own keys need no transfer, so relay attends to them whenever that helps: while its pipeline fills
 * and drains, and in stages that bring the rank less work than the others have. Ranks wait for each other in
 * every round, so each keeps to the same pace. */
#ifndef RSP_PLAN_PACING_H
#define RSP_PLAN_PACING_H

#include "plan/planner.h"

enum { RSP_OWN_PIECES = 64 };

typedef struct rsp_pacer {
    rsp_planner *planner;
    int64_t pairs_before[RSP_OWN_PIECES + 1]; /* each piece of the own keys */
    int64_t next_piece;
    int64_t all_pairs, done_pairs,
        counted_blocks; /* of any keys; the done ones are in the pass's first blocks */
} rsp_pacer;

rsp_status rsp_pacer_init(rsp_pacer *pacer, rsp_planner *planner);

static inline int64_t rsp_own_pairs(const rsp_pacer *pacer) { return pacer->pairs_before[RSP_OWN_PIECES]; }

/* Attends to own keys until the pass has about `pairs`, but leaves at least `kept` pairs of them. */
rsp_status rsp_pacer_catch_up(rsp_pacer *pacer, int64_t pairs, int64_t kept);

#endif
