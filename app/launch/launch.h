/* Where the ranks come from: threads of this process, or the processes of a launcher such as mpirun or srun.
 */
#ifndef APP_LAUNCH_LAUNCH_H
#define APP_LAUNCH_LAUNCH_H

#include <ringspan/collectives.h>
#include <ringspan/limits.h>

#include "base/status.h"

#define LAUNCH_USUAL_TIMEOUT 300

typedef struct launch {
    int dp, cp;         /* replicas, and the ranks of each */
    int threads;        /* of each rank */
    int ranks_here;     /* on this machine */
    int ranks_per_node; /* the most on any machine: the same on all ranks */
    double timeout;     /* for a rank that gives no sign of life, in seconds; 0 for none */
    bool leads;         /* this process has rank 0 */
    rsp_group *group;   /* of a launcher's processes; else NULL, which rsp_group_agree takes too */
} launch;

static inline int launch_ranks(const launch *l) { return l->dp * l->cp; }

/* `cp` or a thread count of 0 is left open, and `dp` of 0 is 1. MPI is started only if a launcher has started
 * several processes. */
rsp_status launch_start(int64_t dp, int64_t cp, int64_t threads, int64_t timeout, launch *l);
rsp_status launch_run(const launch *l, rsp_rank_body *body, void *context);
void launch_free(launch *l);

/* In place of launch_start, for a process whose flags are wrong. Any other ranks get its error too. */
rsp_status launch_refuse(rsp_status status);

/* The last thing that any process does. Until all ranks are here none exits, so each gets its error printed.
 * A rank that has failed, and finds the others going on, ends the job. */
void launch_end(rsp_status status);

#endif
