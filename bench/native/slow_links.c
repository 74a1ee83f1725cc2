#include "slow_links.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

enum { TICK_MICROSECONDS = 200, LINKS = 4 * MOST_SLOW_RANKS };

typedef struct message {
    int from, to;
    rsp_transfer *send, *receive; /* it moves once it has both */
    double bytes_left, rate;
} message;

typedef struct endpoint {
    slow_network *network;
    int rank;
    double processor_time, time; /* when it last left the transport */
} endpoint;

struct slow_network {
    rsp_plan_options machine;
    double slowdown;
    endpoint endpoints[MOST_SLOW_RANKS];
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t arrived;
    RSP_LIST(message) messages;
    bool has_ended;
};

static bool is_near(const slow_network *n, const message *m) {
    return m->from / n->machine.ranks_per_node == m->to / n->machine.ranks_per_node;
}
static int link_out(const slow_network *n, const message *m) { return 4 * m->from + 2 * is_near(n, m); }
static int link_in(const slow_network *n, const message *m) { return 4 * m->to + 2 * is_near(n, m) + 1; }
static bool lacks_rate(const message *m) { return m->send && m->receive && m->rate == 0; }

/* Max-min fairness: the link with the least to give settles its messages' rates, and the rest share what is
 * left. */
static void share_links(slow_network *n) {
    message *first = n->messages.items, *end = first + n->messages.count;
    double spare[LINKS];
    for (int link = 0; link < LINKS; link++)
        spare[link] = link & 2 ? n->machine.node_bandwidth : n->machine.bandwidth;
    for (message *m = first; m < end; m++) m->rate = 0;
    for (;;) {
        int users[LINKS] = {0}, tightest = -1;
        for (message *m = first; m < end; m++)
            if (lacks_rate(m)) users[link_out(n, m)]++, users[link_in(n, m)]++;
        for (int link = 0; link < LINKS; link++)
            if (users[link] &&
                (tightest < 0 || spare[link] / users[link] < spare[tightest] / users[tightest]))
                tightest = link;
        if (tightest < 0) return;
        double rate = fmax(spare[tightest] / users[tightest], 1);
        for (message *m = first; m < end; m++)
            if (lacks_rate(m) && (link_out(n, m) == tightest || link_in(n, m) == tightest))
                m->rate = rate, spare[link_out(n, m)] -= rate, spare[link_in(n, m)] -= rate;
    }
}

static void move_messages(slow_network *n, double seconds) {
    int64_t kept = 0;
    for (int64_t i = 0; i < n->messages.count; i++) {
        message m = n->messages.items[i];
        m.bytes_left -= m.rate * seconds;
        if (m.bytes_left > 0) {
            n->messages.items[kept++] = m;
            continue;
        }
        memcpy(m.receive->data, m.send->data, (size_t)m.send->bytes);
        m.send->state[0].integer = m.receive->state[0].integer = true;
    }
    if (kept < n->messages.count) pthread_cond_broadcast(&n->arrived);
    n->messages.count = kept;
}

static void *run_network(void *context) {
    slow_network *n = context;
    bool has_ended = false;
    for (double before = rsp_seconds(); !has_ended; usleep(TICK_MICROSECONDS)) {
        pthread_mutex_lock(&n->lock);
        double now = rsp_seconds();
        move_messages(n, now - before);
        share_links(n);
        before = now, has_ended = n->has_ended;
        pthread_mutex_unlock(&n->lock);
    }
    return NULL;
}

static double processor_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Sleeps until the rank's work since it left the transport has taken its slowed time. */
static slow_network *enter(endpoint *own) {
    double early =
        own->time + own->network->slowdown * (processor_time() - own->processor_time) - rsp_seconds();
    if (early > 1e-6 * TICK_MICROSECONDS) usleep((useconds_t)(1e6 * early));
    pthread_mutex_lock(&own->network->lock);
    return own->network;
}

static int leave(endpoint *own, rsp_status status) {
    pthread_mutex_unlock(&own->network->lock);
    own->processor_time = processor_time(), own->time = rsp_seconds();
    return (int)status;
}

static int start(endpoint *own, rsp_transfer *transfer, bool sends) {
    slow_network *n = enter(own);
    int from = sends ? own->rank : transfer->peer, to = sends ? transfer->peer : own->rank;
    transfer->state[0].integer = false;
    for (int64_t i = 0; i < n->messages.count; i++) {
        message *m = &n->messages.items[i];
        rsp_transfer **place = sends ? &m->send : &m->receive;
        if (m->from != from || m->to != to || *place) continue;
        *place = transfer;
        return leave(own, RSP_OK);
    }
    return leave(own, RSP_PUSH(n->messages, (message){from, to, sends ? transfer : NULL,
                                                      sends ? NULL : transfer, (double)transfer->bytes, 0}));
}

static int start_send(void *context, rsp_transfer *transfer) { return start(context, transfer, true); }
static int start_receive(void *context, rsp_transfer *transfer) { return start(context, transfer, false); }

static int wait_for(void *context, rsp_transfer *transfer) {
    slow_network *n = enter(context);
    while (!transfer->state[0].integer) pthread_cond_wait(&n->arrived, &n->lock);
    return leave(context, RSP_OK);
}

static void give_up(void *context, const char *reason) {
    fprintf(stderr, "rank %d: %s\n", ((endpoint *)context)->rank, reason);
    _exit(EXIT_FAILURE);
}

rsp_status slow_network_join(slow_network *network, int rank, int degree, rsp_group **group) {
    static const rsp_transport transport = {sizeof transport, start_send, start_receive, NULL,
                                            wait_for,         give_up,    NULL};
    network->endpoints[rank] = (endpoint){network, rank, processor_time(), rsp_seconds()};
    return rsp_group_create(&transport, &network->endpoints[rank], rank, degree, group);
}

rsp_status slow_network_create(const rsp_plan_options *machine, double slowdown, slow_network **network) {
    RSP_TRY(RSP_NEW(*network, 1));
    **network = (slow_network){*machine, slowdown, .lock = PTHREAD_MUTEX_INITIALIZER,
                               .arrived = PTHREAD_COND_INITIALIZER};
    return pthread_create(&(*network)->thread, NULL, run_network, *network)
               ? RSP_FAIL(RSP_NO_MEMORY, "no thread")
               : RSP_OK;
}

void slow_network_destroy(slow_network *network) {
    pthread_mutex_lock(&network->lock);
    network->has_ended = true;
    pthread_mutex_unlock(&network->lock);
    pthread_join(network->thread, NULL);
    free(network->messages.items);
    free(network);
}
