#include "launch/launch.h"

#include <stdio.h>
#include <unistd.h>

#include "base/integer.h"
#include "base/memory.h"
#include "io/message.h"
#include "io/system_memory.h"
#include "launch/processes.h"
#include "launch/threads.h"
#include <ringspan/cpu.h>
#include <ringspan/limits.h>

typedef struct launcher {
    const char *variable;  /* that holds the number of ranks */
    bool may_be_inherited; /* from the shell of `srun --pty`, so that one rank says nothing of this process */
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
    RSP_TRY(processes_join(l));
    int ranks = rsp_group_degree(l->group);
    l->cp = ranks / l->dp;
    l->leads = rsp_group_rank(l->group) == 0;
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
    *l = (launch){
        .dp = (int)rsp_max(dp, 1), .cp = (int)rsp_max(cp, 1), .timeout = (double)timeout, .leads = true};
    long ranks;
    const launcher *row = find_launcher(&ranks);
    if (ranks > 1)
        RSP_TRY(join_launcher(l, row, ranks, cp));
    else if ((int64_t)l->dp * l->cp > RSP_MAX_THREAD_RANKS)
        return RSP_FAIL(RSP_INVALID, "--dp times --cp is over %d, the most as threads; use mpirun",
                        RSP_MAX_THREAD_RANKS);
    else
        l->ranks_here = l->ranks_per_node = launch_ranks(l);

    /* A launcher's rank may have cores of its own, or share all of the machine's. */
    int64_t cores = system_available_cores(),
            share = (row ? sysconf(_SC_NPROCESSORS_ONLN) : cores) / l->ranks_here;
    if (!l->group) cores = rsp_max(cores / l->ranks_here, 1);
    l->threads = (int)(threads ? threads : rsp_clamp(rsp_min(cores, share), 1, RSP_MAX_THREADS));
    if (row && l->leads && cores < (threads ? threads : share))
        message_print("warning: a rank is bound to %" PRId64 " core%s, where it could use %" PRId64
                      "; start it with %s",
                      cores, cores == 1 ? "" : "s", threads ? threads : share, row->unbind);
    return RSP_OK;
}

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
    launch l = {.timeout = LAUNCH_USUAL_TIMEOUT};
    char reason[RSP_ERROR_BYTES];
    snprintf(reason, sizeof reason, "%s", rsp_last_error());
    long ranks;
    if (find_launcher(&ranks) && ranks > 1) processes_join(&l);
    status = rsp_group_agree(l.group, RSP_FAIL(status, "%s", reason));
    launch_free(&l);
    return status;
}

void launch_end(rsp_status status) { processes_leave(status); }
