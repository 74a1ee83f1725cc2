/* Starts and ends MPI, and watches its ranks. Their watchdogs form a ring: each sends the next a heartbeat at
 * every check, whatever its rank is doing, and ends the job when the previous one falls silent or its own
 * rank is blocked. */
#include "launch/mpi_job.h"

#include <math.h>
#include <ringspan/mpi.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/mpi_abort.h"
#include "launch/watchdog.h"
#include "os/message.h"

enum { HEARTBEAT, HEARTBEATS_SENT }; /* tags */
enum { LEAST_SECONDS_FOR_MPI = 60, SECONDS_TO_FAIL_TOGETHER = 10, SLEEPS_A_SECOND = 1000 };

static struct {
    bool joined;
    int rank, previous, next;
    double timeout, silence;
    watchdog timer;
    MPI_Comm ring;
    MPI_Request heartbeat;
    int64_t sent, received;
    int64_t *nodes;
} job;

static void end_job(int rank, const char *fault) {
    watchdog_report(rank, fault, job.timeout);
    rsp_mpi_abort(MPI_COMM_WORLD);
}

static void receive_heartbeat(void) {
    MPI_Recv(NULL, 0, MPI_BYTE, job.previous, HEARTBEAT, job.ring, MPI_STATUS_IGNORE);
    job.received++;
}

static void check_heartbeats(void *context, bool is_blocked) {
    (void)context;
    int is_sent, arrived;
    if (is_blocked) end_job(job.rank, WATCHDOG_BLOCKED);
    MPI_Test(&job.heartbeat, &is_sent, MPI_STATUS_IGNORE);
    if (is_sent) MPI_Isend(NULL, 0, MPI_BYTE, job.next, HEARTBEAT, job.ring, &job.heartbeat), job.sent++;
    job.silence += WATCHDOG_INTERVAL;
    while (MPI_Iprobe(job.previous, HEARTBEAT, job.ring, &arrived, MPI_STATUS_IGNORE), arrived)
        receive_heartbeat(), job.silence = 0;
    if (job.silence >= job.timeout) end_job(job.previous, "has given no sign of life");
}

/* While MPI starts and ends there is no heartbeat ring, so the missing rank cannot be named. */
static void check_deadline(void *verb, bool is_blocked) {
    (void)is_blocked;
    job.silence += WATCHDOG_INTERVAL;
    if (job.silence < fmax(job.timeout, LEAST_SECONDS_FOR_MPI)) return;
    message_print("MPI has taken over %.0f seconds to %s, so the job ends; is a rank or the network stuck?",
                  job.silence, (const char *)verb);
    _exit(EXIT_FAILURE);
}

static rsp_status watch(watchdog_check *check, const char *verb, bool can) {
    watchdog_stop(&job.timer);
    job.silence = 0;
    return watchdog_start(&job.timer, can ? job.timeout : 0, check, (void *)verb);
}

static rsp_status find_nodes(int ranks, mpi_ranks *joined) {
    RSP_TRY(RSP_NEW(job.nodes, ranks));
    RSP_TRY(rsp_nodes_from_mpi(MPI_COMM_WORLD, job.nodes));
    joined->nodes = job.nodes, joined->ranks_here = 0;
    for (int rank = 0; rank < ranks; rank++) joined->ranks_here += job.nodes[rank] == job.nodes[job.rank];
    return RSP_OK;
}

rsp_status mpi_join(double timeout, mpi_ranks *joined) {
    int provided, ranks, all_can;
    job.timeout = timeout, job.heartbeat = MPI_REQUEST_NULL;
    RSP_TRY(watch(check_deadline, "start", true));
    MPI_Init_thread(NULL, NULL, timeout > 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_dup(MPI_COMM_WORLD, &job.ring);
    MPI_Comm_rank(job.ring, &job.rank);
    MPI_Comm_size(job.ring, &ranks);
    job.previous = (job.rank + ranks - 1) % ranks, job.next = (job.rank + 1) % ranks, job.joined = true;
    RSP_TRY(find_nodes(ranks, joined));

    int can = timeout > 0 && provided == MPI_THREAD_MULTIPLE;
    MPI_Allreduce(&can, &all_can, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (timeout > 0 && !all_can && (can || job.rank == 0))
        message_print("warning: --timeout has no effect, since %s",
                      can ? "another rank has none" : "this MPI lacks MPI_THREAD_MULTIPLE");
    RSP_TRY(rsp_group_from_mpi(MPI_COMM_WORLD, &joined->group));
    return watch(check_heartbeats, NULL, all_can && ranks > 1);
}

static void wait_for_all(rsp_status status) {
    MPI_Request barrier;
    int met;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    for (int64_t sleeps = 0; MPI_Test(&barrier, &met, MPI_STATUS_IGNORE), !met; sleeps++) {
        usleep(1000000 / SLEEPS_A_SECOND);
        if (status == RSP_OK || sleeps < (int64_t)SECONDS_TO_FAIL_TOGETHER * SLEEPS_A_SECOND) continue;
        message_print("rank %d has failed alone, so the job ends", job.rank);
        rsp_mpi_abort(MPI_COMM_WORLD);
    }
}

/* MPI wants every message received before it ends. */
static void close_ring(void) {
    int64_t coming;
    MPI_Sendrecv(&job.sent, 1, MPI_INT64_T, job.next, HEARTBEATS_SENT, &coming, 1, MPI_INT64_T, job.previous,
                 HEARTBEATS_SENT, job.ring, MPI_STATUS_IGNORE);
    while (job.received < coming) receive_heartbeat();
    MPI_Wait(&job.heartbeat, MPI_STATUS_IGNORE);
    MPI_Comm_free(&job.ring);
}

void mpi_leave(rsp_status status) {
    if (!job.joined) return;
    wait_for_all(status);
    watch(check_deadline, "end", true);
    close_ring();
    MPI_Finalize();
    watchdog_stop(&job.timer);
}
