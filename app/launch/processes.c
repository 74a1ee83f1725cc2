/* The ranks' watchdogs form a ring. Each sends the next an empty message at every look, whatever its rank is
 * doing, and ends the job when the one before falls silent or its own rank is blocked. */
#include "launch/processes.h"

#include <math.h>
#include <ringspan/mpi.h>
#include <stdlib.h>
#include <unistd.h>

#include "io/message.h"
#include "launch/watchdog.h"

enum { BEAT, BEATS_SENT }; /* tags */
enum { LEAST_SECONDS_FOR_MPI = 60, SECONDS_TO_FAIL_TOGETHER = 10, NAPS_A_SECOND = 1000 };

static struct {
    bool joined;
    int rank, previous, next;
    double timeout, silence;
    watchdog dog;
    MPI_Comm ring;
    MPI_Request beat;
    int64_t beats_sent, beats_received;
} job;

static void end_job(int rank, const char *fault) {
    watchdog_bark(rank, fault, job.timeout);
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void receive_beat(void) {
    MPI_Recv(NULL, 0, MPI_BYTE, job.previous, BEAT, job.ring, MPI_STATUS_IGNORE);
    job.beats_received++;
}

static void look_at_ring(void *context, bool is_blocked) {
    (void)context;
    int sent, arrived;
    if (is_blocked) end_job(job.rank, WATCHDOG_BLOCKED);
    MPI_Test(&job.beat, &sent, MPI_STATUS_IGNORE);
    if (sent) MPI_Isend(NULL, 0, MPI_BYTE, job.next, BEAT, job.ring, &job.beat), job.beats_sent++;
    job.silence += WATCHDOG_INTERVAL;
    while (MPI_Iprobe(job.previous, BEAT, job.ring, &arrived, MPI_STATUS_IGNORE), arrived)
        receive_beat(), job.silence = 0;
    if (job.silence >= job.timeout) end_job(job.previous, "has given no sign of life");
}

/* While MPI starts and ends there is no ring, and no telling who is missing. */
static void look_at_clock(void *verb, bool is_blocked) {
    (void)is_blocked;
    job.silence += WATCHDOG_INTERVAL;
    if (job.silence < fmax(job.timeout, LEAST_SECONDS_FOR_MPI)) return;
    message_print("MPI has taken over %.0f seconds to %s, so the job ends; is a rank or the network stuck?",
                  job.silence, (const char *)verb);
    _exit(EXIT_FAILURE);
}

static rsp_status watch(watchdog_look *look, const char *verb, bool can) {
    watchdog_stop(&job.dog);
    job.silence = 0;
    return watchdog_start(&job.dog, can ? job.timeout : 0, look, (void *)verb);
}

static void count_ranks_by_machine(launch *l) {
    MPI_Comm machine;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_size(machine, &l->ranks_here);
    MPI_Comm_free(&machine);
    MPI_Allreduce(&l->ranks_here, &l->ranks_per_node, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
}

rsp_status processes_join(launch *l) {
    int provided, ranks, all_can;
    job.timeout = l->timeout, job.beat = MPI_REQUEST_NULL;
    RSP_TRY(watch(look_at_clock, "start", true));
    MPI_Init_thread(NULL, NULL, l->timeout > 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_dup(MPI_COMM_WORLD, &job.ring);
    MPI_Comm_rank(job.ring, &job.rank);
    MPI_Comm_size(job.ring, &ranks);
    job.previous = (job.rank + ranks - 1) % ranks, job.next = (job.rank + 1) % ranks, job.joined = true;
    count_ranks_by_machine(l);

    int can = l->timeout > 0 && provided == MPI_THREAD_MULTIPLE;
    MPI_Allreduce(&can, &all_can, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (l->timeout > 0 && !all_can && (can || job.rank == 0))
        message_print("warning: --timeout has no effect, since %s",
                      can ? "another rank has none" : "this MPI lacks MPI_THREAD_MULTIPLE");
    RSP_TRY(rsp_group_from_mpi(MPI_COMM_WORLD, &l->group));
    return watch(look_at_ring, NULL, all_can && ranks > 1);
}

static void meet(rsp_status status) {
    MPI_Request barrier;
    int met;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    for (int64_t naps = 0; MPI_Test(&barrier, &met, MPI_STATUS_IGNORE), !met; naps++) {
        usleep(1000000 / NAPS_A_SECOND);
        if (status == RSP_OK || naps < (int64_t)SECONDS_TO_FAIL_TOGETHER * NAPS_A_SECOND) continue;
        message_print("rank %d has failed alone, so the job ends", job.rank);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

/* MPI wants every message received before it ends. */
static void close_ring(void) {
    int64_t coming;
    MPI_Sendrecv(&job.beats_sent, 1, MPI_INT64_T, job.next, BEATS_SENT, &coming, 1, MPI_INT64_T, job.previous,
                 BEATS_SENT, job.ring, MPI_STATUS_IGNORE);
    while (job.beats_received < coming) receive_beat();
    MPI_Wait(&job.beat, MPI_STATUS_IGNORE);
    MPI_Comm_free(&job.ring);
}

void processes_leave(rsp_status status) {
    if (!job.joined) return;
    meet(status);
    watch(look_at_clock, "end", true);
    close_ring();
    MPI_Finalize();
    watchdog_stop(&job.dog);
}
