/* NCCL's sends and receives, as strict as its documentation allows. */
#include <nccl.h>
#include <string.h>

#include "emulator/streams.h"

enum { MOST_MESSAGES = 64 };

typedef struct message {
    bool sending, done;
    int peer;
    void *data;
    size_t bytes;
} message;

typedef struct exchange {
    ncclComm_t communicator;
    cudaStream_t stream;
    int64_t place; /* so many of the stream's operations come before it */
    int count;
    message messages[MOST_MESSAGES];
    struct exchange *next;
} exchange;

struct ncclComm {
    struct ncclComm *world;
    int rank, degree;
    exchange *oldest; /* that is not finished */
    ncclResult_t error;
    bool aborted;
};

static _Thread_local exchange open_group;
static _Thread_local int depth, questions_left;

static message *partner_in(exchange *other, int rank, const message *own) {
    for (message *m = other->messages; m < other->messages + other->count; m++)
        if (!m->done && m->peer == rank && m->sending != own->sending) return m;
    return NULL;
}

static void attempt_message(ncclComm_t self, message *own, bool force) {
    ncclComm_t peer = &self->world[own->peer];
    exchange *other = peer->oldest;
    if (peer->aborted) self->error = ncclRemoteError;
    if (peer->aborted || !other) return;
    message *partner = partner_in(other, self->rank, own);
    if (force) advance(other->stream, other->place + !partner, true);
    if (own->done || !partner || partner->done || other->stream->finished != other->place) return;
    if (partner->bytes != own->bytes) {
        self->error = peer->error = ncclInvalidUsage;
        return;
    }
    memcpy(own->sending ? partner->data : own->data, own->sending ? own->data : partner->data, own->bytes);
    own->done = partner->done = true;
    note_progress();
}

/* Of its messages to or from one peer, only the first that is not done may move. */
static bool attempt_exchange(void *argument, bool force) {
    exchange *own = argument;
    ncclComm_t self = own->communicator;
    bool all_done = true;
    for (message *m = own->messages; m < own->messages + own->count && !self->aborted; all_done &= m++->done)
        if (partner_in(own, m->peer, &(message){.sending = !m->sending}) == m)
            attempt_message(self, m, force);
    if (all_done) self->oldest = own->next;
    return all_done;
}

static void put_on_stream(void) {
    lock_device();
    open_group.place = open_group.stream->queued;
    exchange **link = &open_group.communicator->oldest;
    while (*link) link = &(*link)->next;
    *link = enqueue(open_group.stream, attempt_exchange, &open_group, sizeof open_group);
    run_eager_streams();
    unlock_device();
    open_group.count = 0;
}

static ncclResult_t add(message m, ncclDataType_t type, ncclComm_t communicator, cudaStream_t stream) {
    lock_device();
    int gpu = gpu_of(m.data, (int64_t)m.bytes);
    unlock_device();
    if (depth == 0 || questions_left > 0 || open_group.count == MOST_MESSAGES || type != ncclUint8 ||
        gpu != communicator->rank || stream->gpu != gpu || m.peer < 0 || m.peer >= communicator->degree)
        return ncclInvalidUsage;
    open_group.communicator = communicator, open_group.stream = stream;
    open_group.messages[open_group.count++] = m;
    return ncclSuccess;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's */
ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    MAY_FAIL(ncclInternalError);
    return add((message){true, false, peer, (void *)data, count}, type, communicator, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    MAY_FAIL(ncclInternalError);
    return add((message){false, false, peer, data, count}, type, communicator, stream);
}

ncclResult_t ncclGroupStart(void) {
    MAY_FAIL(ncclInternalError);
    return depth++ == 0 ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclGroupEnd(void) {
    depth--;
    if (fails_here(__builtin_return_address(0))) return open_group.count = 0, ncclInternalError;
    if (open_group.count == 0) return ncclSuccess;
    if (settings.non_blocking) return questions_left = 2, ncclInProgress;
    put_on_stream();
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
    MAY_FAIL(ncclInternalError);
    if (questions_left > 0 && --questions_left == 0) put_on_stream();
    lock_device();
    *error = questions_left > 0 ? ncclInProgress : communicator->error;
    unlock_device();
    return ncclSuccess;
}

/* Rank r is on GPU r. */
ncclResult_t ncclCommInitAll(ncclComm_t *communicators, int degree, const int *gpus) {
    lock_device();
    ncclComm_t world = kept((size_t)degree * sizeof *world);
    unlock_device();
    for (int rank = 0; rank < degree; rank++) {
        world[rank] = (struct ncclComm){.world = world, .rank = rank, .degree = degree};
        communicators[rank] = &world[rank];
    }
    return gpus ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    lock_device();
    communicator->aborted = true;
    unlock_device();
    open_group.count = questions_left = 0;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
    return communicator->aborted ? ncclInvalidUsage : ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int *rank) {
    MAY_FAIL(ncclInternalError);
    return *rank = communicator->rank, ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t communicator, int *gpu) {
    MAY_FAIL(ncclInternalError);
    return *gpu = communicator->rank, ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int *degree) {
    MAY_FAIL(ncclInternalError);
    return *degree = communicator->degree, ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInternalError ? "a planted error"
           : result == ncclRemoteError ? "a peer has gone"
                                       : "a misuse";
}

const char *ncclGetLastError(ncclComm_t communicator) { return (void)communicator, ""; }
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
