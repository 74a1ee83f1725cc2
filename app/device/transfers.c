/* Carries out an all-gather, or a reduce-scatter as an all-to-all and a sum. */
#include "device/transfers.h"

#include "base/status.h"

rsp_status transfers_start(device *d, rsp_group *group, const exchange *e) {
    int rank = rsp_group_rank(group), degree = rsp_group_degree(group);
    int64_t bytes = matrix_bytes(e->own);
    rsp_transfer *next = e->transfers;
    for (int distance = 1; distance < degree; distance++) {
        int peer = (rank + distance) % degree;
        void *theirs = matrix_at(e->whole, peer, 0);
        RSP_TRY(rsp_start_receive(group, next++, peer,
                                  e->reduces ? e->received + peer * e->own.width : theirs, bytes));
        RSP_TRY(rsp_start_send(group, next++, peer, e->reduces ? theirs : e->own.data, bytes));
    }
    rsp_poll(group);
    if (!e->reduces) d->copy(d, matrix_rows(e->whole, rank, 1), e->own);
    return RSP_OK;
}

rsp_status transfers_finish(device *d, rsp_group *group, const exchange *e) {
    int rank = rsp_group_rank(group), degree = rsp_group_degree(group);
    RSP_TRY(rsp_wait(group, e->transfers, 2 * ((int64_t)degree - 1)));
    for (int peer = 0; e->reduces && peer < degree; peer++)
        d->add(d, e->own.data,
               peer == rank ? matrix_at(e->whole, rank, 0) : e->received + peer * e->own.width, e->own.width);
    return RSP_OK;
}
