/* What the parts of the checking device share. */
#ifndef TESTS_CHECKING_STREAMS_H
#define TESTS_CHECKING_STREAMS_H

#include <pthread.h>

#include "emulator/checking.h"

extern checking_settings settings;
extern _Thread_local int current_gpu;
extern cudaError_t sticky_error; /* of a kernel. As on a GPU, nothing runs after it */

/* 0 if RINGSPAN_EMULATED_GPU names none. */
int emulated_capability(void);

/* One lock guards the device, and is held while work runs. */
void lock_device(void);
void unlock_device(void);

/* Every function that can fail starts with this. */
bool fails_here(const void *site);
#define MAY_FAIL(error) \
    if (fails_here(__builtin_return_address(0))) return (error)

/* The rest is for whoever holds the lock. */

/* Does an operation, or returns false if it cannot yet. On `force`, it first runs what it waits for. */
typedef bool attempt_function(void *argument, bool force);

struct CUstream_st {
    struct operation *first, *last;
    int64_t queued, finished;
    int64_t waited_for;   /* by the host: so many operations */
    bool follows_kernels; /* it has some, or has waited for another stream */
    int gpu, number;
    pthread_t owner;
    bool is_second;
    int64_t blocked_in_round;
    struct CUstream_st *next;
};

/* Zeroed, and valid until the next reset. `alive` counts what the program has yet to give back. */
void *kept(size_t bytes);
extern int alive;

/* Appends an operation, with a copy of the argument, which it returns. Call run_eager_streams afterwards. */
void *enqueue(cudaStream_t stream, attempt_function *attempt, const void *argument, size_t bytes);
void run_eager_streams(void);

/* Both at once, under the lock, if the stream is the current GPU's. The default stream runs it at once. */
cudaError_t submit(cudaStream_t stream, attempt_function *attempt, const void *argument, size_t bytes);

/* Runs a stream until so many of its operations are finished. False if it is blocked before that. */
bool advance(cudaStream_t stream, int64_t count, bool force);
void note_progress(void);
void note_host_wait(cudaStream_t stream);

/* The GPU that holds all these bytes, or else one of these two. */
enum { PAGEABLE = -1, PINNED = -2 };
int gpu_of(const void *data, int64_t bytes);
void forget_memory(void);

#endif
