#include "support/checking_transport.h"

#include <pthread.h>
#include <string.h>

#include "support/numbers.h"

enum { MOST_RANKS = 16, FAILURE = 42 };

/* The nth message from one rank to another. */
typedef struct message {
    struct message *next;
    rsp_transfer *send, *receive;
    bool send_started, receive_started, delivered;
    void *copy; /* if the sender stopped waiting first */
    int64_t bytes;
} message;

struct checked_world {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool aborted;
    message *messages[MOST_RANKS][MOST_RANKS];
};

checked_world *checked_world_create(void) {
    checked_world *world = zeros(1, sizeof *world);
    pthread_mutex_init(&world->lock, NULL);
    pthread_cond_init(&world->changed, NULL);
    return world;
}

void checked_world_destroy(checked_world *world) {
    for (int i = 0; i < MOST_RANKS * MOST_RANKS; i++) {
        for (message *m = world->messages[i / MOST_RANKS][i % MOST_RANKS], *next; m; m = next) {
            next = m->next;
            free(m->copy), free(m);
        }
    }
    free(world);
}

static int start(checker *self, rsp_transfer *transfer, bool sending) {
    checked_world *world = self->world;
    pthread_mutex_lock(&world->lock);
    message **link =
        sending ? &world->messages[self->rank][transfer->peer] : &world->messages[transfer->peer][self->rank];
    while (*link && (sending ? (*link)->send_started : (*link)->receive_started)) link = &(*link)->next;
    if (!*link) *link = zeros(1, sizeof **link), (*link)->bytes = transfer->bytes;
    message *m = transfer->state[0].pointer = *link;
    *(sending ? &m->send : &m->receive) = transfer;
    *(sending ? &m->send_started : &m->receive_started) = true;
    transfer->state[1].integer = sending;
    int code = m->bytes == transfer->bytes ? 0 : FAILURE;
    pthread_cond_broadcast(&world->changed);
    pthread_mutex_unlock(&world->lock);
    return code;
}

static int start_send(void *context, rsp_transfer *transfer) {
    checker *self = context;
    self->bytes_sent += transfer->bytes;
    return --self->fail_in == 0 ? FAILURE : start(self, transfer, true);
}

static int start_receive(void *context, rsp_transfer *transfer) {
    memset(transfer->data, 0xff, (size_t)transfer->bytes);
    return start(context, transfer, false);
}

static int wait_for(void *context, rsp_transfer *transfer) {
    checker *self = context;
    checked_world *world = self->world;
    message *m = transfer->state[0].pointer;
    size_t bytes = (size_t)transfer->bytes;
    pthread_mutex_lock(&world->lock);
    while (!world->aborted && !(m->send_started && m->receive_started))
        pthread_cond_wait(&world->changed, &world->lock);
    bool aborted = world->aborted, sending = transfer->state[1].integer;
    if (!aborted && sending) {
        if (!m->delivered) m->copy = memcpy(zeros(transfer->bytes, 1), transfer->data, bytes);
        if ((uintptr_t)transfer->data - (uintptr_t)self->workspace < (uintptr_t)self->workspace_bytes)
            memset(transfer->data, 0xff, bytes);
    } else if (!aborted) {
        memcpy(transfer->data, m->copy ? m->copy : m->send->data, bytes);
        m->delivered = true;
    }
    pthread_mutex_unlock(&world->lock);
    return aborted ? FAILURE : 0;
}

static void abort_world(void *context, const char *reason) {
    (void)reason;
    checked_world *world = ((checker *)context)->world;
    pthread_mutex_lock(&world->lock);
    world->aborted = true;
    pthread_cond_broadcast(&world->changed);
    pthread_mutex_unlock(&world->lock);
}

const rsp_transport checking_transport = {
    sizeof checking_transport, start_send, start_receive, NULL, wait_for, abort_world, NULL};
