/* Transfers and collectives on a group. Collectives are written once, above the transport, and sum in rank
 * order: a run gives the same bits on every transport. A failed transfer aborts the group. */
#ifndef RSP_COMM_GROUP_H
#define RSP_COMM_GROUP_H

#include <ringspan/group.h>

#include "base/status.h"

enum { RSP_MOST_SUMS = 6, RSP_MOST_THREAD_RANKS = 1024 };

struct rsp_group {
    int rank, degree;
    rsp_transport transport;
    void *context;
    bool words_its_errors; /* the transport sets the error text itself */
    rsp_group *whole;      /* itself, or the group that it is a part of, which keeps the next four */
    int first;             /* its rank 0's rank there */
    bool aborted;
    _Atomic bool is_waiting; /* for another thread to read */
    double seconds_waited;
    void (*on_wait)(void *context, double start, double end); /* if set, told of each wait */
    void *on_wait_context;
    /* Room for the collectives, so that they need not allocate. */
    int64_t *offsets;        /* [degree + 1] */
    uint64_t *words;         /* [degree, 1 + RSP_MOST_SUMS] */
    rsp_transfer *transfers; /* [2 degree + 2] */
};

/* A group of one, which has nobody to talk to. */
RSP_SHARED rsp_status rsp_group_alone(rsp_group **group);

/* Ranks [first, first + degree) of `whole`, this one among them, on its transport. Any two of them must start
 * their transfers on both groups in one order. Nothing is sent to make it. */
rsp_status rsp_group_part(rsp_group *whole, int first, int degree, rsp_group **part);

RSP_SHARED rsp_status rsp_start_send(rsp_group *group, rsp_transfer *transfer, int peer, const void *data,
                                     int64_t bytes);
RSP_SHARED rsp_status rsp_start_receive(rsp_group *group, rsp_transfer *transfer, int peer, void *data,
                                        int64_t bytes);
RSP_SHARED rsp_status rsp_wait(rsp_group *group, rsp_transfer *transfers, int64_t count);

static inline void rsp_poll(const rsp_group *group) {
    if (group->transport.poll && !group->whole->aborted) group->transport.poll(group->context);
}

/* For a failure that the other ranks cannot be told of in an orderly way. Returns `status`. */
RSP_SHARED rsp_status rsp_abort(rsp_group *group, rsp_status status);

/* Rank r's part of `data` is bytes [offsets[r], offsets[r + 1]). Every rank gets all parts. */
rsp_status rsp_all_gather_at(rsp_group *group, void *data, const int64_t *offsets);

/* Gives every rank what rank 0 has. For small data. */
rsp_status rsp_broadcast(rsp_group *group, void *data, int64_t bytes);

/* In the next two, rank r's slice of `count` elements starts at rsp_cut(count, degree, r). */
rsp_status rsp_all_gather(rsp_group *group, void *data, int64_t count, int64_t element_bytes);

/* Leaves the sum over the ranks in this rank's slice. `room` has at least a float for each rank. */
rsp_status rsp_reduce_scatter(rsp_group *group, float *data, int64_t count, float *room, int64_t room_floats);

/* Gathers each rank's `tag`, unless NULL, and its values into `group->words`, and sums the values. */
rsp_status rsp_sum_words(rsp_group *group, const uint64_t *tag, double *values, int64_t count);

static inline rsp_status rsp_sum_over_ranks(rsp_group *group, double *value) {
    return rsp_sum_words(group, NULL, value, 1);
}

/* Something that must be the same on every rank. */
typedef struct rsp_fact {
    const char *name;
    enum { RSP_COUNTED, RSP_MEASURED, RSP_HASHED } kind; /* how a message shows it */
    union {
        int64_t count;
        double measure;
        uint64_t hash;
    };
} rsp_fact;

enum { RSP_MOST_FACTS = 32 };

/* rsp_group_agree, which also fails on every rank, naming it, if a fact differs. The same exchange sums
 * `values` over the ranks. Their count is the same on all, whatever the status. */
RSP_SHARED rsp_status rsp_agree_and_sum(rsp_group *group, rsp_status status, const rsp_fact *facts,
                                        int64_t count, double *values, int64_t value_count);

static inline rsp_status rsp_agree_on(rsp_group *group, rsp_status status, const rsp_fact *facts,
                                      int64_t count) {
    return rsp_agree_and_sum(group, status, facts, count, NULL, 0);
}

#endif
