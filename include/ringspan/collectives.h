/* Transfers and collectives on host memory, for what a trainer sends besides attention's keys. They work
 * over every transport and sum in rank order, so a run has the same bits on threads and under MPI. */
#ifndef RINGSPAN_COLLECTIVES_H
#define RINGSPAN_COLLECTIVES_H

#include <ringspan/group.h>

RSP_BEGIN_DECLARATIONS

/* Between two ranks, sends and receives match in the order in which they start, attention's included.
 * A transfer of 0 bytes does nothing. */
RSP_API rsp_status rsp_start_send(rsp_group *group, rsp_transfer *transfer, int peer, const void *data,
                                  int64_t bytes);
RSP_API rsp_status rsp_start_receive(rsp_group *group, rsp_transfer *transfer, int peer, void *data,
                                     int64_t bytes);
RSP_API rsp_status rsp_wait(rsp_group *group, rsp_transfer *transfers, int64_t count);

/* Lets started transfers move, and returns at once. */
RSP_API void rsp_poll(const rsp_group *group);

/* In the next three, all ranks pass the same sizes. That is not checked. */

/* Gives every rank what rank 0 has. For small data. */
RSP_API rsp_status rsp_broadcast(rsp_group *group, void *data, int64_t bytes);

/* In place: rank r fills elements [r count / degree, (r + 1) count / degree), and all get the rest. */
RSP_API rsp_status rsp_all_gather(rsp_group *group, void *data, int64_t count, int64_t element_bytes);

/* Replaces a few values by their sums over the ranks. */
RSP_API rsp_status rsp_all_reduce(rsp_group *group, double *values, int64_t count);

typedef enum rsp_item_kind { RSP_ITEM_INTEGER, RSP_ITEM_REAL, RSP_ITEM_HASH } rsp_item_kind;

/* Something that must be the same on every rank. An error shows an integer or a real, but not a hash. */
typedef struct rsp_check_item {
    const char *name;
    rsp_item_kind kind;
    union {
        int64_t integer;
        double real;
        uint64_t hash;
    };
} rsp_check_item;

enum { RSP_MAX_CHECK_ITEMS = 32 };

/* As rsp_group_agree, but it also fails on every rank with RSP_MISMATCH if an item differs, and names it. */
RSP_API rsp_status rsp_check_consistency(rsp_group *group, rsp_status status, const rsp_check_item *items,
                                         int64_t count);

RSP_END_DECLARATIONS
#endif
