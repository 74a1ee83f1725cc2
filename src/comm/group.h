/* Inside a group, and the collectives that only the library uses. */
#ifndef RSP_COMM_GROUP_H
#define RSP_COMM_GROUP_H

#include <ringspan/collectives.h>
#include <ringspan/limits.h>

#include "base/status.h"

enum { RSP_MOST_SUMS = 6 }; /* in one exchange */

struct rsp_group {
    int rank, degree;
    rsp_transport transport;
    void *context;
    bool sets_error_text; /* the transport does, when a transfer fails */
    rsp_group *whole;     /* itself, or the group that it is a part of, which keeps the next four */
    int first;            /* its rank 0's rank there */
    bool aborted;
    _Atomic bool is_waiting; /* for another thread to read */
    double seconds_waited;
    rsp_wait_callback *on_wait;
    void *on_wait_context;
    /* Buffers of the collectives, so that they need not allocate. */
    int64_t *offsets;        /* [degree + 1] */
    uint64_t *words;         /* [degree, 1 + RSP_MOST_SUMS] */
    rsp_transfer *transfers; /* [2 degree + 2] */
};

/* Rank r's part of `data` is bytes [offsets[r], offsets[r + 1]). Every rank gets all parts. */
rsp_status rsp_all_gather_at(rsp_group *group, void *data, const int64_t *offsets);

/* Leaves the sum over the ranks in this rank's slice, which is as in rsp_all_gather. `scratch` has at least a
 * float for each rank. */
rsp_status rsp_reduce_scatter(rsp_group *group, float *data, int64_t count, float *scratch,
                              int64_t scratch_floats);

/* Gathers each rank's `tag`, unless NULL, and its values into `group->words`, and sums the values. */
rsp_status rsp_gather_and_sum(rsp_group *group, const uint64_t *tag, double *values, int64_t count);

/* rsp_check_consistency, whose one exchange also sums `values` over the ranks. Every rank passes as many
 * values, whatever its status. */
rsp_status rsp_check_and_sum(rsp_group *group, rsp_status status, const rsp_check_item *items, int64_t count,
                             double *values, int64_t value_count);

#endif
