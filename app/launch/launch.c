/* Starts the ranks, as threads of this process or by joining those that a launcher has started. */
#include "launch/launch.h"

#include <ringspan/cpu.h>
#include <ringspan/limits.h>
#include <stdio.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/memory.h"
#include "launch/mpi_job.h"
#include "launch/watchdog.h"
#include "os/bytes.h"
#include "os/message.h"
#include "os/resources.h"

typedef struct launcher {
    const char *variable;  /* that holds the number of ranks */
    bool may_be_inherited; /* by the shell of `srun --pty`, so a count of 1 says nothing about this process */
    const char *unbind;    /* the flag that gives a rank more cores */
} launcher;

static const launcher LAUNCHERS[] = {
    {"OMPI_COMM_WORLD_SIZE", false, "mpirun --bind-to none"},
    {"PMI_SIZE", true, "mpiexec -bind-to none, or srun --cpus-per-task"},
    {"SLURM_STEP_NUM_TASKS", true, "srun --cpus-per-task"},
};

/* `*ranks` is 1 without a launcher. */
static const launcher *find_launcher(long *ranks) {
    for (const launcher *row = LAUNCHERS; row < LAUNCHERS + RSP_COUNT(LAUNCHERS); row++) {
        const char *value = getenv(row->variable);
        if (value && (*ranks = strtol(value, NULL, 10)) >= (row->may_be_inherited ? 2 : 1)) return row;
    }
    *ranks = 1;
    return NULL;
}

static rsp_status check_degrees(const launch *l, int64_t cp, int ranks) {
    if (cp == 0 ? ranks % l->dp == 0 : cp * l->dp == ranks) return RSP_OK;
    if (cp == 0)
        return RSP_FAIL(RSP_INVALID, "--dp is %d, which does not divide the launcher's %d ranks", l->dp,
                        ranks);
    if (l->dp > 1)
        return RSP_FAIL(RSP_INVALID,
                        "--dp %d times --cp %" PRId64 " is %" PRId64 ", but the launcher started %d ranks; "
                        "make them equal, or leave --cp out",
                        l->dp, cp, l->dp * cp, ranks);
    return RSP_FAIL(RSP_INVALID,
                    "--cp is %" PRId64
                    ", but the launcher started %d ranks; make them equal, leave --cp out, or "
                    "train replicas with --dp",
                    cp, ranks);
}

static rsp_status join_launcher(launch *l, const launcher *row, long started, int64_t cp) {
    mpi_ranks joined;
    RSP_TRY(mpi_join(l->timeout, &joined));
    l->group = joined.group, l->ranks_here = joined.ranks_here, l->nodes = joined.nodes;
    int ranks = rsp_group_degree(l->group);
    l->cp = ranks / l->dp;
    return rsp_group_agree(
        l->group,
        ranks == started
            ? check_degrees(l, cp, ranks)
            : RSP_FAIL(RSP_INVALID,
                       "the launcher started %ld ranks (%s), but MPI sees %d; use the launcher of the MPI "
                       "that ringspan was built with",
                       started, row->variable, ranks));
}

rsp_status launch_start(int64_t dp, int64_t cp, int64_t threads, int64_t timeout, launch *l) {
    *l = (launch){.dp = (int)rsp_max(dp, 1), .cp = (int)rsp_max(cp, 1), .timeout = (double)timeout};
    long ranks;
    const launcher *row = find_launcher(&ranks);
    if (ranks > 1)
        RSP_TRY(join_launcher(l, row, ranks, cp));
    else if ((int64_t)l->dp * l->cp > RSP_MAX_THREAD_RANKS)
        return RSP_FAIL(RSP_INVALID, "--dp times --cp is over %d, the most as threads; use mpirun",
                        RSP_MAX_THREAD_RANKS);
    else
        l->ranks_here = launch_ranks(l);

    /* A launcher's rank may have cores of its own, or share all of the machine's. */
    int64_t cores = system_available_cores(),
            share = (row ? sysconf(_SC_NPROCESSORS_ONLN) : cores) / l->ranks_here;
    if (!l->group) cores = rsp_max(cores / l->ranks_here, 1);
    l->threads = (int)(threads ? threads : rsp_clamp(rsp_min(cores, share), 1, RSP_MAX_THREADS));
    if (row && is_root(l->group) && cores < (threads ? threads : share))
        message_print("warning: a rank is bound to %" PRId64 " core%s, where it could use %" PRId64
                      "; start it with %s",
                      cores, plural(cores), threads ? threads : share, row->unbind);
    return RSP_OK;
}

/* Ranks as threads */

typedef struct thread_job {
    const launch *launch;
    rsp_rank_body *body;
    void *context;
    rsp_group *_Atomic *groups; /* of the ranks that are running */
} thread_job;

/* Rank 0 runs on the main thread, whose name is the process's name. */
static rsp_status run_rank(rsp_group *group, void *context) {
    const thread_job *c = context;
    if (rsp_group_rank(group) > 0)
        pthread_setname_np(pthread_self(), FORMAT(32, "rank %d", rsp_group_rank(group)));
    c->groups[rsp_group_rank(group)] = group;
    rsp_status status = c->body(group, c->context);
    c->groups[rsp_group_rank(group)] = NULL;
    return status;
}

/* When one rank blocks, the others end up asleep waiting for it. A single thread cannot be killed, so the
 * process ends. */
static void check_threads(void *context, bool is_blocked) {
    const thread_job *c = context;
    for (int rank = 0; is_blocked && rank < launch_ranks(c->launch); rank++) {
        const rsp_group *group = c->groups[rank];
        if (!group || rsp_group_is_waiting(group)) continue;
        watchdog_report(rank, WATCHDOG_BLOCKED, c->launch->timeout);
        _exit(EXIT_FAILURE);
    }
}

static rsp_status threads_run(const launch *l, rsp_rank_body *body, void *context) {
    thread_job c = {l, body, context, NULL};
    watchdog timer;
    RSP_TRY(RSP_NEW(c.groups, launch_ranks(l)));
    rsp_status status = watchdog_start(&timer, launch_ranks(l) > 1 ? l->timeout : 0, check_threads, &c);
    if (status == RSP_OK) status = rsp_run_threads(launch_ranks(l), run_rank, &c);
    watchdog_stop(&timer);
    free((void *)c.groups);
    return status;
}

/* Running */

rsp_status launch_run(const launch *l, rsp_rank_body *body, void *context) {
    if (!l->group) return threads_run(l, body, context);
    /* Some launchers, and the kernel when it is out of memory, name only the process that they lost. */
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    message_print("rank %d is process %d on %s", rsp_group_rank(l->group), (int)getpid(), host);
    return body(l->group, context);
}

void launch_free(launch *l) { rsp_group_destroy(l->group); }

rsp_status launch_refuse(rsp_status status) {
    mpi_ranks joined = {0};
    const char *reason = FORMAT(RSP_ERROR_BYTES, "%s", rsp_last_error());
    long ranks;
    if (find_launcher(&ranks) && ranks > 1) mpi_join(LAUNCH_USUAL_TIMEOUT, &joined);
    status = rsp_group_agree(joined.group, RSP_FAIL(status, "%s", reason));
    rsp_group_destroy(joined.group);
    return status;
}

void launch_end(rsp_status status) { mpi_leave(status); }
