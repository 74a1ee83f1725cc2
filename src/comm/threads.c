/* Ranks as threads. A transfer that finds no partner is queued, and whoever starts the partner copies the
 * data, so the rank that is ahead never stops to copy. */
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "comm/group.h"

enum { YIELDS_BEFORE_SLEEP = 2000 };
enum { NEXT, PHASE };             /* in a transfer's state */
enum { QUEUED, COPYING, DONE };   /* its phases */
enum { SENDS, RECEIVES, QUEUES }; /* a rank's queues */

typedef struct world world;

typedef struct member {
    world *world;
    int rank;
    pthread_t thread;
    rsp_group *group;
    rsp_transfer *queues[QUEUES]; /* oldest first */
    pthread_cond_t woken;
    bool ended;
} member;

struct world {
    int degree;
    member *members;
    rsp_rank_body *body;
    void *context;
    pthread_mutex_t lock; /* guards all below, the members, and the state of transfers */
    int copying;
    bool aborted;
    rsp_status status; /* the first failure */
    char error[RSP_ERROR_BYTES];
};

static void wake_all(world *w) {
    for (int rank = 0; rank < w->degree; rank++) pthread_cond_signal(&w->members[rank].woken);
}

static void note_failure(world *w, rsp_status status, const char *error) {
    if (w->status != RSP_OK || status == RSP_OK) return;
    w->status = status;
    snprintf(w->error, sizeof w->error, "%s", error);
}

static rsp_status failure_of_peer(const world *w, int peer) {
    if (w->status != RSP_OK) return RSP_FAIL(RSP_TRANSPORT, "another rank failed: %s", w->error);
    return RSP_FAIL(RSP_TRANSPORT, "rank %d ended while another waited for it", peer);
}

/* The link that points at a queue's first transfer with `peer`, or else its last link. */
static rsp_transfer **find(rsp_transfer **link, int peer) {
    while (*link && (*link)->peer != peer) link = (rsp_transfer **)&(*link)->state[NEXT].pointer;
    return link;
}

static rsp_status start_locked(member *self, rsp_transfer *transfer, int queue) {
    world *w = self->world;
    if (w->aborted) return failure_of_peer(w, transfer->peer);
    member *peer = &w->members[transfer->peer];
    rsp_transfer **link = find(&peer->queues[queue == SENDS ? RECEIVES : SENDS], self->rank),
                 *partner = *link;
    if (!partner) {
        *find(&self->queues[queue], -1) = transfer;
        return RSP_OK;
    }
    if (partner->bytes != transfer->bytes)
        return RSP_FAIL(RSP_TRANSPORT,
                        "ranks %d and %d are out of step: a message of %" PRId64 " bytes met one of %" PRId64,
                        self->rank, peer->rank, transfer->bytes, partner->bytes);
    *link = partner->state[NEXT].pointer;
    partner->state[PHASE].integer = COPYING;
    w->copying++;
    pthread_mutex_unlock(&w->lock);
    memcpy(queue == SENDS ? partner->data : transfer->data, queue == SENDS ? transfer->data : partner->data,
           (size_t)transfer->bytes);
    pthread_mutex_lock(&w->lock);
    w->copying--;
    partner->state[PHASE].integer = transfer->state[PHASE].integer = DONE;
    if (w->aborted) wake_all(w);
    pthread_cond_signal(&peer->woken);
    return RSP_OK;
}

static int start(member *self, rsp_transfer *transfer, int queue) {
    pthread_mutex_lock(&self->world->lock);
    rsp_status status = start_locked(self, transfer, queue);
    pthread_mutex_unlock(&self->world->lock);
    return (int)status;
}

static int start_send(void *context, rsp_transfer *transfer) { return start(context, transfer, SENDS); }
static int start_receive(void *context, rsp_transfer *transfer) { return start(context, transfer, RECEIVES); }

static int wait_for(void *context, rsp_transfer *transfer) {
    member *self = context;
    world *w = self->world;
    rsp_status status = RSP_OK;
    pthread_mutex_lock(&w->lock);
    for (int tries = 0; transfer->state[PHASE].integer != DONE && status == RSP_OK; tries++) {
        if (transfer->state[PHASE].integer == QUEUED && (w->aborted || w->members[transfer->peer].ended)) {
            status = failure_of_peer(w, transfer->peer);
        } else if (tries < YIELDS_BEFORE_SLEEP) {
            pthread_mutex_unlock(&w->lock);
            sched_yield();
            pthread_mutex_lock(&w->lock);
        } else {
            pthread_cond_wait(&self->woken, &w->lock);
        }
    }
    pthread_mutex_unlock(&w->lock);
    return (int)status;
}

/* After this no queue is read again, so it only has to wait for the copies that have begun. */
static void abort_world(void *context, const char *reason) {
    member *self = context;
    world *w = self->world;
    pthread_mutex_lock(&w->lock);
    note_failure(w, RSP_TRANSPORT, reason);
    w->aborted = true;
    wake_all(w);
    while (w->copying > 0) pthread_cond_wait(&self->woken, &w->lock);
    pthread_mutex_unlock(&w->lock);
}

static const rsp_transport transport = {sizeof transport, start_send,  start_receive, NULL,
                                        wait_for,         abort_world, NULL};

static void end_rank(member *self, rsp_status status) {
    world *w = self->world;
    pthread_mutex_lock(&w->lock);
    note_failure(w, status, rsp_last_error());
    self->ended = true;
    wake_all(w);
    pthread_mutex_unlock(&w->lock);
}

static void *run_rank(void *argument) {
    member *self = argument;
    rsp_set_error("rank %d failed without saying why", self->rank);
    end_rank(self, self->world->body(self->group, self->world->context));
    return NULL;
}

/* Rank 0 is the calling thread. */
static void run_world(world *w) {
    int started = 1;
    for (int error = 0; started < w->degree && !error; started += !error) {
        error = pthread_create(&w->members[started].thread, NULL, run_rank, &w->members[started]);
        if (error) rsp_set_error("could not start %d ranks as threads: %s", w->degree, strerror(error));
    }
    if (started == w->degree) {
        run_rank(&w->members[0]);
    } else {
        end_rank(&w->members[0], RSP_SYSTEM);
        abort_world(&w->members[0], rsp_last_error());
    }
    for (int rank = 1; rank < started; rank++) pthread_join(w->members[rank].thread, NULL);
}

rsp_status rsp_run_threads(int degree, rsp_rank_body *body, void *context) {
    if (degree < 1 || degree > RSP_MAX_THREAD_RANKS || !body)
        return RSP_FAIL(RSP_INVALID, "ranks as threads need a function and a degree of 1 to %d, not %d",
                        RSP_MAX_THREAD_RANKS, degree);
    world w = {.degree = degree, .body = body, .context = context, .lock = PTHREAD_MUTEX_INITIALIZER};
    RSP_TRY(RSP_NEW(w.members, degree));
    rsp_status status = RSP_OK;
    for (int rank = 0; rank < degree; rank++) {
        member *m = &w.members[rank];
        *m = (member){.world = &w, .rank = rank, .woken = PTHREAD_COND_INITIALIZER};
        RSP_TRY_OR_DONE(rsp_group_create(&transport, m, rank, degree, &m->group));
        m->group->sets_error_text = true;
    }
    run_world(&w);
    if (w.status != RSP_OK) status = RSP_FAIL(w.status, "%s", w.error);
done:
    for (int rank = 0; rank < degree; rank++) rsp_group_destroy(w.members[rank].group);
    free(w.members);
    return status;
}
