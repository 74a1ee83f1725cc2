#include "comm/group.h"

#include "base/clock.h"
#include "base/memory.h"
#include "core/options.h"

static rsp_status create(rsp_transport transport, int rank, int degree, rsp_group **group) {
    rsp_group *made;
    RSP_TRY(RSP_NEW(made, 1));
    rsp_status status;
    RSP_TRY_OR_DONE(RSP_NEW(made->offsets, (int64_t)degree + 1));
    RSP_TRY_OR_DONE(RSP_NEW(made->words, (int64_t)degree * (1 + RSP_MOST_SUMS)));
    RSP_TRY_OR_DONE(RSP_NEW(made->transfers, 2 * (int64_t)degree + 2));
    made->rank = rank, made->degree = degree, made->transport = transport, made->whole = made;
    *group = made, made = NULL;
done:
    rsp_group_destroy(made);
    return status;
}

rsp_status rsp_group_create(const rsp_transport *transport, void *context, int rank, int degree,
                            rsp_group **group) {
    *group = NULL;
    rsp_transport table = {.size = sizeof table};
    RSP_TRY(rsp_take_options(&table, transport, "{.size = sizeof(rsp_transport)}"));
    if (!table.start_send || !table.start_receive || !table.wait || !table.abort)
        return RSP_FAIL(RSP_INVALID, "a transport needs start_send, start_receive, wait and abort");
    if (rank < 0 || rank >= degree)
        return RSP_FAIL(RSP_INVALID, "a group of degree %d has no rank %d", degree, rank);
    RSP_TRY(create(table, rank, degree, group));
    (*group)->context = context;
    return RSP_OK;
}

rsp_status rsp_group_alone(rsp_group **group) {
    *group = NULL;
    return create((rsp_transport){0}, 0, 1, group);
}

rsp_status rsp_group_part(rsp_group *whole, int first, int degree, rsp_group **part) {
    *part = NULL;
    if (first < 0 || first > whole->rank || degree <= whole->rank - first || degree > whole->degree - first)
        return RSP_FAIL(RSP_INVALID,
                        "%d ranks from rank %d on are no part of a group of %d that holds rank %d", degree,
                        first, whole->degree, whole->rank);
    RSP_TRY(create(whole->transport, whole->rank - first, degree, part));
    (*part)->transport.destroy = NULL;
    (*part)->context = whole->context, (*part)->whole = whole->whole, (*part)->first = whole->first + first;
    return RSP_OK;
}

void rsp_group_destroy(rsp_group *group) {
    if (!group) return;
    if (group->transport.destroy) group->transport.destroy(group->context);
    free(group->offsets);
    free(group->words);
    free(group->transfers);
    free(group);
}

int rsp_group_rank(const rsp_group *group) { return group->rank; }
int rsp_group_degree(const rsp_group *group) { return group->degree; }

void rsp_poll(const rsp_group *group) {
    if (group->transport.poll && !group->whole->aborted) group->transport.poll(group->context);
}

rsp_status rsp_group_abort(rsp_group *group, rsp_status status) {
    group = group->whole;
    if (!group->aborted && group->transport.abort) group->transport.abort(group->context, rsp_last_error());
    group->aborted = true;
    return status;
}

bool rsp_group_is_aborted(const rsp_group *group) { return group->whole->aborted; }
bool rsp_group_is_waiting(const rsp_group *group) { return group->whole->is_waiting; }
double rsp_group_seconds_waited(const rsp_group *group) { return group->whole->seconds_waited; }

void rsp_group_on_wait(rsp_group *group, rsp_wait_callback *callback, void *context) {
    group->whole->on_wait = callback, group->whole->on_wait_context = context;
}

static rsp_status call(rsp_group *group, int (*function)(void *, rsp_transfer *), rsp_transfer *transfer) {
    group = group->whole;
    if (group->aborted) return RSP_FAIL(RSP_TRANSPORT, "the group was aborted by an earlier failure");
    int code = function(group->context, transfer);
    if (code == 0) return RSP_OK;
    if (!group->sets_error_text)
        rsp_set_error("a transfer with rank %d failed with code %d", transfer->peer, code);
    return rsp_group_abort(group, RSP_TRANSPORT);
}

static rsp_status start_transfer(rsp_group *group, int (*function)(void *, rsp_transfer *),
                                 rsp_transfer *transfer, int peer, void *data, int64_t bytes) {
    *transfer = (rsp_transfer){.peer = group->first + peer, .data = data, .bytes = bytes};
    if (bytes == 0) return RSP_OK;
    if (bytes > 0 && peer >= 0 && peer < group->degree && peer != group->rank)
        return call(group, function, transfer);
    return rsp_group_abort(group, RSP_FAIL(RSP_INVALID,
                                           "rank %d of %d cannot exchange %" PRId64 " bytes with rank %d",
                                           group->rank, group->degree, bytes, peer));
}

rsp_status rsp_start_send(rsp_group *group, rsp_transfer *transfer, int peer, const void *data,
                          int64_t bytes) {
    return start_transfer(group, group->transport.start_send, transfer, peer, (void *)data, bytes);
}

rsp_status rsp_start_receive(rsp_group *group, rsp_transfer *transfer, int peer, void *data, int64_t bytes) {
    return start_transfer(group, group->transport.start_receive, transfer, peer, data, bytes);
}

rsp_status rsp_wait(rsp_group *group, rsp_transfer *transfers, int64_t count) {
    group = group->whole;
    double start = rsp_seconds();
    rsp_status status = RSP_OK;
    group->is_waiting = true;
    for (int64_t i = 0; i < count && status == RSP_OK; i++)
        if (transfers[i].bytes > 0) status = call(group, group->transport.wait, &transfers[i]);
    group->is_waiting = false;
    RSP_TRY(status);
    double end = rsp_seconds();
    group->seconds_waited += end - start;
    if (group->on_wait) group->on_wait(group->on_wait_context, start, end);
    return RSP_OK;
}
