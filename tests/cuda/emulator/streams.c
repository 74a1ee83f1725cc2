/* Streams and events, and the settings. */
#include "emulator/streams.h"

#include <string.h>
#include <unistd.h>

#include "support/numbers.h"

enum { MOST_SITES = 200 };

typedef struct operation {
    attempt_function *attempt;
    void *argument;
    struct operation *next;
} operation;

struct CUevent_st {
    cudaStream_t stream;
    int64_t count;
};

typedef struct block {
    struct block *next;
    void *data;
} block;

checking_settings settings;
checking_counts checking_counted;
cudaError_t sticky_error;
_Thread_local int current_gpu, checking_stalls, checking_builds;
_Thread_local bool checking_armed;
int alive;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static block *blocks;
static cudaStream_t streams;
static int64_t progress, search_round;
static const void *sites[MOST_SITES];
static int site_count;

void lock_device(void) { pthread_mutex_lock(&lock); }
void unlock_device(void) { pthread_mutex_unlock(&lock); }
void note_progress(void) { progress++; }

void note_host_wait(cudaStream_t stream) {
    checking_counted.host_waits += stream->waited_for < stream->queued;
    stream->waited_for = stream->queued;
}

void *kept(size_t bytes) {
    block *made = zeros(1, sizeof *made);
    *made = (block){blocks, calloc(1, bytes)};
    blocks = made;
    return made->data;
}

int checking_reset(checking_settings chosen) {
    int left = alive;
    forget_memory();
    while (blocks) {
        block *next = blocks->next;
        free(blocks->data), free(blocks);
        blocks = next;
    }
    settings = chosen, streams = NULL, alive = site_count = 0, sticky_error = cudaSuccess;
    return left;
}

bool fails_here(const void *site) {
    if (!checking_armed || checking_has_failed_a_call()) return false;
    for (int i = 0; i < site_count; i++)
        if (sites[i] == site) return false;
    sites[site_count++] = site;
    return checking_has_failed_a_call();
}

bool checking_has_failed_a_call(void) { return site_count > 0 && site_count == settings.failing_site; }

/* A stream that is being run, or was found blocked, is not tried again in the same round. */
bool advance(cudaStream_t stream, int64_t count, bool force) {
    if (stream->finished >= count) return true;
    if (stream->blocked_in_round == search_round) return false;
    stream->blocked_in_round = search_round;
    while (stream->finished < count) {
        if (!stream->first->attempt(stream->first->argument, force)) return false;
        stream->first = stream->first->next, stream->finished++, progress++;
    }
    stream->blocked_in_round = 0;
    return true;
}

void run_eager_streams(void) {
    for (int64_t before = -1; settings.eager_transfers && before != progress;) {
        before = progress, search_round++;
        for (cudaStream_t stream = streams; stream; stream = stream->next)
            if (stream->is_second) advance(stream, stream->queued, false);
    }
}

void *enqueue(cudaStream_t stream, attempt_function *attempt, const void *argument, size_t bytes) {
    operation *made = kept(sizeof *made);
    *made = (operation){attempt, memcpy(kept(bytes), argument, bytes), NULL};
    *(stream->first ? &stream->last->next : &stream->first) = made;
    stream->last = made, stream->queued++;
    return made->argument;
}

cudaError_t submit(cudaStream_t stream, attempt_function *attempt, const void *argument, size_t bytes) {
    if (stream && stream->gpu != current_gpu) return cudaErrorInvalidResourceHandle;
    lock_device();
    if (stream)
        enqueue(stream, attempt, argument, bytes);
    else
        attempt((void *)argument, true);
    run_eager_streams();
    cudaError_t error = stream ? cudaSuccess : sticky_error;
    unlock_device();
    return error;
}

/* One operation at a time, so that eager streams can follow each. Other processes cannot run our streams when
 * they need them, so all run once this one is blocked. */
static bool finish(cudaStream_t stream) {
    lock_device();
    note_host_wait(stream);
    for (int64_t before = -1; stream->first && before != progress;) {
        before = progress, search_round++;
        advance(stream, stream->finished + 1, true);
        run_eager_streams();
    }
    bool is_done = !stream->first;
    for (cudaStream_t other = streams; other && !is_done && settings.is_one_process_of_many;
         other = other->next)
        search_round++, advance(other, other->queued, true);
    unlock_device();
    return is_done;
}

static cudaError_t create(cudaStream_t *stream, bool is_second) {
    static _Thread_local int made;
    lock_device();
    *stream = kept(sizeof **stream);
    **stream = (struct CUstream_st){.follows_kernels = !is_second,
                                    .gpu = current_gpu,
                                    .number = made++ % 10,
                                    .owner = pthread_self(),
                                    .is_second = is_second,
                                    .next = streams};
    streams = *stream, alive++;
    unlock_device();
    return cudaSuccess;
}

static cudaError_t give_back(void) {
    lock_device();
    alive--;
    unlock_device();
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return create(stream, false); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    MAY_FAIL(cudaErrorUnknown);
    return flags == cudaStreamNonBlocking && priority <= 0 ? create(stream, true) : cudaErrorInvalidValue;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    MAY_FAIL(cudaErrorUnknown);
    *lowest = 0, *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int *gpu) {
    MAY_FAIL(cudaErrorUnknown);
    *gpu = stream->gpu;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    checking_stalls++;
    return finish(stream) ? sticky_error : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    checking_stalls++;
    while (!finish(stream)) usleep(50);
    return sticky_error;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    finish(stream);
    return give_back();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    *event = kept(sizeof **event), alive++;
    unlock_device();
    return flags == cudaEventDisableTiming ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    MAY_FAIL(cudaErrorUnknown);
    return event ? give_back() : cudaErrorInvalidValue;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    *event = (struct CUevent_st){stream, stream->queued};
    unlock_device();
    return cudaSuccess;
}

static bool attempt_wait(void *argument, bool force) {
    const struct CUevent_st *event = argument;
    return event->stream->finished >= event->count || (force && advance(event->stream, event->count, true));
}

/* A wait for uploaded tables has no role, and is dropped only by its kind. */
static wait_role role_of(cudaStream_t waiter, cudaStream_t source) {
    if (!waiter->is_second) return source->follows_kernels ? KERNELS_FOR_TRANSFERS : WAIT_ROLES;
    if (pthread_equal(waiter->owner, source->owner)) return TRANSFERS_FOR_KERNELS;
    return source->is_second ? TRANSFERS_FOR_ANOTHER_RANKS_TRANSFERS : TRANSFERS_FOR_ANOTHER_RANKS_KERNELS;
}

/* It waits for the event's latest record at this moment. CUDA lets one that has none pass, which hides a
 * fault. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    struct CUevent_st record = *event;
    unlock_device();
    if (!record.stream || flags) return cudaErrorInvalidValue;
    int kind = 100 * !pthread_equal(stream->owner, record.stream->owner) + 10 * stream->number +
               record.stream->number;
    lock_device();
    checking_counted.waits[kind] = stream->follows_kernels = true;
    unlock_device();
    if (role_of(stream, record.stream) == settings.dropped || (kind > 0 && kind == settings.dropped_kind))
        return cudaSuccess;
    return submit(stream, attempt_wait, &record, sizeof record);
}

typedef struct host_call {
    void (*function)(void *);
    void *argument;
} host_call;

static bool attempt_call(void *argument, bool force) {
    const host_call *call = argument;
    (void)force;
    if (!sticky_error) call->function(call->argument);
    return true;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void *), void *argument) {
    return submit(stream, attempt_call, &(host_call){function, argument}, sizeof(host_call));
}
