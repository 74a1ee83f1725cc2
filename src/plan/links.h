/* The simulator's clock: timers, and links that share their bandwidth equally among their transfers. */
#ifndef RSP_PLAN_LINKS_H
#define RSP_PLAN_LINKS_H

#include "base/memory.h"

/* A fixed number of timers, as a tournament in which the earliest wins. */
typedef struct rsp_timers {
    int64_t count;
    double *times;    /* infinite if not set */
    int32_t *winners; /* [2 count]: the overall one is at 1 */
} rsp_timers;

/* `timers` starts zeroed, and is to be freed after a failure too. */
rsp_status rsp_timers_init(rsp_timers *timers, int64_t count);
void rsp_timers_free(rsp_timers *timers);
void rsp_timers_set(rsp_timers *timers, int64_t timer, double time);
static inline int64_t rsp_timers_next(const rsp_timers *timers) { return timers->winners[1]; }

typedef struct rsp_flow {
    double done_at; /* a value of the link's `served` */
    int64_t transfer;
} rsp_flow;

/* All of a link's transfers advance alike, so one number tracks them. A link starts zeroed. */
typedef struct rsp_link {
    RSP_LIST(rsp_flow) flows; /* a heap, with the first to end on top */
    double served, updated;   /* the seconds that a transfer which never ended would have had, and when */
    double busy;              /* the seconds of all of its transfers */
} rsp_link;

/* `seconds` is what the transfer would take alone. */
rsp_status rsp_link_add(rsp_link *link, double now, double seconds, int64_t transfer);

/* When the next transfer ends, or infinity. */
double rsp_link_next_end(const rsp_link *link);

/* Takes that transfer off the link, at that time. */
int64_t rsp_link_pop(rsp_link *link);

#endif
