/* Declares where the ranks come from: threads of this process, or the processes of a launcher such as mpirun
 * or srun. */
#ifndef APP_LAUNCH_LAUNCH_H
#define APP_LAUNCH_LAUNCH_H

#include <ringspan/collectives.h>
#include <ringspan/limits.h>

#include "base/status.h"

#define LAUNCH_USUAL_TIMEOUT 300

typedef struct launch {
    int dp, cp;           /* replicas, and the ranks of each */
    int threads;          /* of each rank */
    int ranks_here;       /* on this machine */
    const int64_t *nodes; /* by rank, under a launcher; else NULL */
    double timeout;       /* for a rank that gives no sign of life, in seconds; 0 for none */
    rsp_group *group;     /* of a launcher's processes; else NULL, which rsp_group_agree takes too */
} launch;

static inline int launch_ranks(const launch *l) { return l->dp * l->cp; }

/* Rank 0 is the root. A process without a group counts as the root too. */
static inline bool is_root(const rsp_group *group) { return !group || rsp_group_rank(group) == 0; }

/* Collective. Only the root makes the call, and every rank gets its status. */
#define ON_ROOT(group, call) rsp_group_agree(group, is_root(group) ? (call) : RSP_OK)

/* `cp` or a thread count of 0 is left open, and `dp` of 0 is 1. MPI is started only if a launcher has started
 * several processes. */
rsp_status launch_start(int64_t dp, int64_t cp, int64_t threads, int64_t timeout, launch *l);
rsp_status launch_run(const launch *l, rsp_rank_body *body, void *context);
void launch_free(launch *l);

/* Replaces launch_start in a process whose flags are wrong. Any other ranks get its error too. */
rsp_status launch_refuse(rsp_status status);

/* The last call of every process. No rank exits until all have made it, so that each gets its error printed.
 * A rank that has failed, and finds that the others go on, aborts the job. */
void launch_end(rsp_status status);

/* stop.c: from now on SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU ask the run to save and stop.
 * Ctrl-C again, a second or more later, ends the process at once. */
void stop_listen(void);

/* Collective: whether any rank has been asked. */
rsp_status stop_is_asked(rsp_group *group, bool *asked);

#endif
