/* The transport over MPI 3.1. */
#include <ringspan/mpi.h>

#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "base/mpi_abort.h"
#include "comm/group.h"

/* MPI counts are ints. Tests build this file with a small limit. */
#ifndef RSP_MPI_CHUNK_BYTES
#define RSP_MPI_CHUNK_BYTES (1 << 30)
#endif

enum { DATA_TAG, UNUSED_TAG };

typedef struct connection {
    MPI_Comm communicator;
} connection;

_Static_assert(sizeof(MPI_Request) <= sizeof((rsp_transfer *)0)->state, "a request must fit in a transfer");

static MPI_Request *request_of(rsp_transfer *transfer) { return (MPI_Request *)transfer->state; }

static rsp_status check(int code) {
    if (code == MPI_SUCCESS) return RSP_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    return RSP_FAIL(RSP_TRANSPORT, "MPI: %s", text);
}

/* Whole chunks and a rest, as one type: a message of any size is then one request. */
static rsp_status describe(int64_t bytes, MPI_Datatype *type) {
    int lengths[] = {(int)(bytes / RSP_MPI_CHUNK_BYTES), (int)(bytes % RSP_MPI_CHUNK_BYTES)};
    MPI_Aint offsets[] = {0, (MPI_Aint)(bytes - lengths[1])};
    MPI_Datatype parts[] = {MPI_DATATYPE_NULL, MPI_BYTE};
    RSP_TRY(check(MPI_Type_contiguous(RSP_MPI_CHUNK_BYTES, MPI_BYTE, &parts[0])));
    rsp_status status = check(MPI_Type_create_struct(2, lengths, offsets, parts, type));
    MPI_Type_free(&parts[0]);
    return status == RSP_OK ? check(MPI_Type_commit(type)) : status;
}

static rsp_status start(const connection *c, rsp_transfer *t, bool sending) {
    bool large = t->bytes > RSP_MPI_CHUNK_BYTES;
    MPI_Datatype type = MPI_BYTE;
    if (large) RSP_TRY(describe(t->bytes, &type));
    int count = large ? 1 : (int)t->bytes;
    int code = sending ? MPI_Isend(t->data, count, type, t->peer, DATA_TAG, c->communicator, request_of(t))
                       : MPI_Irecv(t->data, count, type, t->peer, DATA_TAG, c->communicator, request_of(t));
    if (large) MPI_Type_free(&type);
    return check(code);
}

static int blame(const rsp_transfer *transfer, rsp_status status) {
    if (status != RSP_OK)
        rsp_set_error("a transfer with rank %d failed: %s", transfer->peer, rsp_last_error());
    return (int)status;
}

static int start_send(void *context, rsp_transfer *transfer) {
    return blame(transfer, start(context, transfer, true));
}

static int start_receive(void *context, rsp_transfer *transfer) {
    return blame(transfer, start(context, transfer, false));
}

/* MPI moves a large message only inside its own calls. A probe that finds nothing is the cheapest of them. */
static void poll_transfers(void *context) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, UNUSED_TAG, ((connection *)context)->communicator, &found, MPI_STATUS_IGNORE);
}

/* MPI_Wait spins, which starves the peer when there are more ranks than cores. */
static int wait_for(void *context, rsp_transfer *transfer) {
    (void)context;
    for (int done;; sched_yield()) {
        rsp_status status = check(MPI_Test(request_of(transfer), &done, MPI_STATUS_IGNORE));
        if (status != RSP_OK || done) return blame(transfer, status);
    }
}

/* MPI_Abort does not return, so nobody else could tell the reason. */
static void abort_job(void *context, const char *reason) {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    fprintf(stderr, "ringspan: rank %d ends the job: %s\n", rank, reason);
    rsp_mpi_abort(((connection *)context)->communicator);
}

static void destroy(void *context) {
    MPI_Comm_free(&((connection *)context)->communicator);
    free(context);
}

rsp_status rsp_group_from_mpi(MPI_Comm communicator, rsp_group **group) {
    static const rsp_transport transport = {sizeof transport, start_send, start_receive, poll_transfers,
                                            wait_for,         abort_job,  destroy};
    *group = NULL;
    int started = 0, rank = 0, degree = 0;
    MPI_Initialized(&started);
    if (!started || communicator == MPI_COMM_NULL)
        return RSP_FAIL(RSP_INVALID, "a group needs MPI started, and a communicator");
    MPI_Comm own;
    RSP_TRY(check(MPI_Comm_dup(communicator, &own)));
    connection *c = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(check(MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN)));
    RSP_TRY_OR_DONE(check(MPI_Comm_rank(own, &rank)));
    RSP_TRY_OR_DONE(check(MPI_Comm_size(own, &degree)));
    RSP_TRY_OR_DONE(RSP_NEW(c, 1));
    c->communicator = own;
    RSP_TRY_OR_DONE(rsp_group_create(&transport, c, rank, degree, group));
    (*group)->sets_error_text = true;
    return RSP_OK;
done:
    MPI_Comm_free(&own);
    free(c);
    return status;
}

/* A node is named after its lowest rank. */
rsp_status rsp_nodes_from_mpi(MPI_Comm communicator, int64_t *nodes) {
    int started = 0, rank = 0;
    MPI_Initialized(&started);
    if (!started || communicator == MPI_COMM_NULL || !nodes)
        return RSP_FAIL(RSP_INVALID, "finding the nodes needs MPI started, a communicator and an array");
    MPI_Comm node;
    RSP_TRY(check(MPI_Comm_rank(communicator, &rank)));
    RSP_TRY(check(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node)));
    int64_t lowest = rank;
    rsp_status status = check(MPI_Bcast(&lowest, 1, MPI_INT64_T, 0, node));
    MPI_Comm_free(&node);
    RSP_TRY(status);
    return check(MPI_Allgather(&lowest, 1, MPI_INT64_T, nodes, 1, MPI_INT64_T, communicator));
}
