#include "launch/threads.h"

#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"
#include "launch/watchdog.h"

typedef struct crew {
    const launch *launch;
    rsp_rank_body *body;
    void *context;
    rsp_group *_Atomic *groups; /* of the ranks that are running */
} crew;

/* Rank 0 is the main thread, whose name is the process's. */
static rsp_status run_rank(rsp_group *group, void *context) {
    const crew *c = context;
    char name[32];
    snprintf(name, sizeof name, "rank %d", rsp_group_rank(group));
    if (rsp_group_rank(group) > 0) pthread_setname_np(pthread_self(), name);
    c->groups[rsp_group_rank(group)] = group;
    rsp_status status = c->body(group, c->context);
    c->groups[rsp_group_rank(group)] = NULL;
    return status;
}

/* The others sleep once they wait for a blocked rank. A thread cannot be ended alone. */
static void look_at_crew(void *context, bool is_blocked) {
    const crew *c = context;
    for (int rank = 0; is_blocked && rank < launch_ranks(c->launch); rank++) {
        const rsp_group *group = c->groups[rank];
        if (!group || rsp_group_is_waiting(group)) continue;
        watchdog_bark(rank, WATCHDOG_BLOCKED, c->launch->timeout);
        _exit(EXIT_FAILURE);
    }
}

rsp_status threads_run(const launch *l, rsp_rank_body *body, void *context) {
    crew c = {l, body, context, NULL};
    watchdog dog;
    RSP_TRY(RSP_NEW(c.groups, launch_ranks(l)));
    rsp_status status = watchdog_start(&dog, launch_ranks(l) > 1 ? l->timeout : 0, look_at_crew, &c);
    if (status == RSP_OK) status = rsp_run_threads(launch_ranks(l), run_rank, &c);
    watchdog_stop(&dog);
    free((void *)c.groups);
    return status;
}
