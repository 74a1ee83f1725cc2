/* A group is one rank's connection to the others. One thread at a time may use it, and all ranks make their
 * collective calls on it in the same order. For MPI, see <ringspan/mpi.h>.
 *
 * NULL stands for a rank that is alone in rsp_group_agree, rsp_check_consistency, rsp_attention_create,
 * rsp_unshard, and the calls of <ringspan/terms.h> and <ringspan/objective.h>. rsp_group_destroy ignores
 * NULL. Every other call needs a group. The calls here that make a group set it to NULL when they fail. */
#ifndef RINGSPAN_GROUP_H
#define RINGSPAN_GROUP_H

#include <ringspan/base.h>

RSP_BEGIN_DECLARATIONS

typedef struct rsp_group rsp_group;

/* Runs `body` once for each rank, each on a thread of its own, and returns when all have ended, with the
 * first failure and its text. A rank that waits for one that has ended gets an error. */
typedef rsp_status rsp_rank_body(rsp_group *group, void *context);
RSP_API rsp_status rsp_run_threads(int degree, rsp_rank_body *body, void *context);

/* One message. It stays at its address, and its data untouched, from its start until its wait returns. */
typedef struct rsp_transfer {
    int peer; /* never the rank itself */
    void *data;
    int64_t bytes; /* never 0, and the same on both sides */
    union {
        void *pointer;
        int64_t integer;
    } state[4]; /* the transport's own */
} rsp_transfer;

/* The caller's own transport. Between two ranks, sends and receives match in the order in which they start.
 * Starting must not wait for the peer. The functions that return an int give 0, or a code of their own. */
typedef struct rsp_transport {
    size_t size; /* sizeof(rsp_transport) */
    int (*start_send)(void *context, rsp_transfer *transfer);
    int (*start_receive)(void *context, rsp_transfer *transfer);
    /* Lets started transfers move while the rank computes. May be NULL. */
    void (*poll)(void *context);
    int (*wait)(void *context, rsp_transfer *transfer);
    /* This rank cannot go on. Peers must not wait for it for ever, and once this returns, no started transfer
     * may be touched. */
    void (*abort)(void *context, const char *reason);
    /* Called by rsp_group_destroy. May be NULL. */
    void (*destroy)(void *context);
} rsp_transport;

RSP_API rsp_status rsp_group_create(const rsp_transport *transport, void *context, int rank, int degree,
                                    rsp_group **group);

/* A group of one rank, for the calls that do not accept NULL. */
RSP_API rsp_status rsp_group_alone(rsp_group **group);

/* Ranks [first, first + degree) of `whole`, this one among them, on its transport: a replica, say. Nothing
 * is sent to make it. Any two ranks must start their transfers on both groups in one order.
 * A part must not outlive `whole`: destroy the part first. */
RSP_API rsp_status rsp_group_part(rsp_group *whole, int first, int degree, rsp_group **part);

RSP_API void rsp_group_destroy(rsp_group *group);

RSP_API int rsp_group_rank(const rsp_group *group);
RSP_API int rsp_group_degree(const rsp_group *group);

/* Collective: turns one rank's failure into a failure on every rank. Returns RSP_OK if every rank passed
 * that, and otherwise on every rank the status and the error text of the lowest rank that failed. */
RSP_API rsp_status rsp_group_agree(rsp_group *group, rsp_status status);

/* For a failure that the others cannot be told of by rsp_group_agree. Their waits fail, and the group and
 * all its parts are unusable from here on. A failed transfer does the same. Returns `status`. */
RSP_API rsp_status rsp_group_abort(rsp_group *group, rsp_status status);
RSP_API bool rsp_group_is_aborted(const rsp_group *group);

/* For profilers and watchdogs. These three count the waits on a group and on all its parts. */
RSP_API double rsp_group_seconds_waited(const rsp_group *group);

/* Any thread may ask this. */
RSP_API bool rsp_group_is_waiting(const rsp_group *group);

/* Calls `callback` after each wait, with seconds on CLOCK_MONOTONIC. NULL stops that. */
typedef void rsp_wait_callback(void *context, double start, double end);
RSP_API void rsp_group_on_wait(rsp_group *group, rsp_wait_callback *callback, void *context);

RSP_END_DECLARATIONS
#endif
