/* NCCL's sends, receives and FSDP's two collectives, as strict as its documentation allows. */
#include <inttypes.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
    int rank, degree, gpu;
    ncclUniqueId id;
    int64_t files[2][MOST_MESSAGES]; /* received from and sent to each peer */
    exchange *oldest;                /* that is not finished */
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

static void attempt_as_file(ncclComm_t self, message *own) {
    int64_t *number = &self->files[own->sending][own->peer];
    char path[200], partial[210];
    snprintf(path, sizeof path, "%s/emulated-nccl-%" PRId64 "-%p-%d-%d-%" PRId64, P_tmpdir, self->id.process,
             (void *)self->id.world, own->sending ? self->rank : own->peer,
             own->sending ? own->peer : self->rank, *number);
    snprintf(partial, sizeof partial, "%s.part", path);
    FILE *file = own->sending ? fopen(partial, "wb") : fopen(path, "rb");
    if (!file) return;
    size_t moved =
        own->sending ? fwrite(own->data, 1, own->bytes, file) : fread(own->data, 1, own->bytes, file);
    if (moved != own->bytes || (!own->sending && fgetc(file) != EOF)) self->error = ncclInvalidUsage;
    fclose(file);
    own->sending ? rename(partial, path) : remove(path);
    own->done = true, ++*number;
    note_progress();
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
            settings.is_one_process_of_many ? attempt_as_file(self, m) : attempt_message(self, m, force);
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
        gpu != communicator->gpu || stream->gpu != gpu || m.peer < 0 || m.peer >= communicator->degree)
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

/* What a collective does once its messages have come: out = the sum of so many parts, or a copy of one. */
typedef struct local_step {
    void *out;
    const void *own;
    const float *parts; /* by rank, but for `own` */
    size_t bytes;
    int rank, degree;
} local_step;

static bool attempt_local_step(void *argument, bool force) {
    const local_step *s = argument;
    (void)force;
    memmove(s->out, s->own, s->bytes);
    for (int peer = 0; s->parts && peer < s->degree; peer++)
        for (size_t i = 0, count = s->bytes / sizeof(float); peer != s->rank && i < count; i++)
            ((float *)s->out)[i] += s->parts[peer * count + i];
    return true;
}

/* In place, `own` must be exactly this rank's part of `whole`. */
static ncclResult_t run_collective(char *whole, char *own, size_t bytes, bool reduces, ncclComm_t self,
                                   cudaStream_t stream) {
    char *mine = whole + self->rank * bytes;
    bool is_apart = own + bytes <= whole || own >= whole + self->degree * bytes;
    lock_device();
    bool is_valid = depth == 0 && (is_apart || own == mine) && stream->gpu == self->gpu &&
                    gpu_of(whole, (int64_t)(self->degree * bytes)) == self->gpu &&
                    gpu_of(own, (int64_t)bytes) == self->gpu;
    char *parts = reduces ? kept(self->degree * bytes) : whole;
    unlock_device();
    if (!is_valid) return ncclInvalidArgument;
    open_group.communicator = self, open_group.stream = stream;
    for (int peer = 0; peer < self->degree; peer++) {
        if (peer == self->rank) continue;
        open_group.messages[open_group.count++] =
            (message){true, false, peer, reduces ? whole + peer * bytes : own, bytes};
        open_group.messages[open_group.count++] = (message){false, false, peer, parts + peer * bytes, bytes};
    }
    put_on_stream();
    local_step step = {reduces ? own : mine, reduces ? mine : own, reduces ? (float *)parts : NULL, bytes,
                       self->rank,           self->degree};
    return submit(stream, attempt_local_step, &step, sizeof step) == cudaSuccess ? ncclSuccess
                                                                                 : ncclInvalidUsage;
}

ncclResult_t ncclAllGather(const void *own, void *whole, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
    return run_collective(whole, (char *)own, count * type, false, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void *whole, void *own, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
    if (type != ncclFloat32 || operation != ncclSum) return ncclInvalidArgument;
    return run_collective((char *)whole, own, count * type, true, communicator, stream);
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
        world[rank] = (struct ncclComm){.world = world, .rank = rank, .degree = degree, .gpu = rank};
        communicators[rank] = &world[rank];
    }
    return gpus ? ncclInvalidArgument : ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    lock_device();
    *id = (ncclUniqueId){kept(sizeof(ncclComm_t)), getpid()};
    unlock_device();
    return ncclSuccess;
}

/* It refuses two ranks on one GPU. */
ncclResult_t ncclCommInitRank(ncclComm_t *communicator, int degree, ncclUniqueId id, int rank) {
    if (settings.stuck_joins == 2 && current_gpu == 1) return ncclInternalError;
    while (settings.stuck_joins) usleep(1000);
    lock_device();
    ncclComm_t own = NULL, *world = settings.is_one_process_of_many ? &own : id.world;
    if (!*world) *world = kept((size_t)degree * sizeof **world);
    bool is_taken = false;
    for (int peer = 0; peer < degree; peer++)
        is_taken |= (*world)[peer].world && (*world)[peer].gpu == current_gpu;
    *communicator = &(*world)[rank];
    **communicator = (struct ncclComm){*world, rank, degree, current_gpu, .id = id};
    unlock_device();
    return is_taken || 2 * degree > MOST_MESSAGES ? ncclInvalidUsage : ncclSuccess;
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
    return *gpu = communicator->gpu, ncclSuccess;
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
