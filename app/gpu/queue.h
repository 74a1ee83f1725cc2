/* Declares a rank's stream of kernels, and how the host feeds and follows it without waiting for it. */
#ifndef APP_GPU_QUEUE_H
#define APP_GPU_QUEUE_H

#include "base/cuda_failure.h"
#include "device/sizes.h"

RSP_BEGIN_DECLARATIONS

enum { STAGING_PARTS = 4 };

/* A GPU's device starts with this. */
typedef struct gpu_queue {
    device table;
    cudaStream_t stream;
    rsp_failure failure; /* after which nothing more is queued */
    char *scratch;       /* for one operation at a time */
    /* The host leaves marks on the stream, and CUDA counts those that the GPU has passed. Other threads read
     * both. */
    int64_t marks, passed;
    /* Writes go through a ring of pinned memory. A part of it is free again once its mark is passed. */
    char *staging;
    int64_t staged, part_marks[STAGING_PARTS];
} gpu_queue;

static inline gpu_queue *queue_of(device *d) { return (gpu_queue *)d; }

/* Makes a call of CUDA unless one has failed, and keeps its failure. */
#define QUEUE(q, function, ...)                                                               \
    ((q)->failure.status == RSP_OK ? rsp_keep(&(q)->failure, RSP_CUDA(function, __VA_ARGS__)) \
                                   : rsp_recall(&(q)->failure))

/* Returns the kept failure, if any, with the rank in its text. */
rsp_status queue_failure(const gpu_queue *q);

/* Returns the mark's number. */
int64_t queue_mark(gpu_queue *q);

/* Has the host wait for a mark, for up to so many seconds. It also ends at a failure. */
bool queue_has_passed(gpu_queue *q, int64_t mark, double seconds);

/* Has a stream's later work wait for what another has so far, by way of the event. */
void queue_order(gpu_queue *q, cudaStream_t later, cudaStream_t earlier, cudaEvent_t event);

/* The device's `write`. */
void queue_write(device *d, void *to, const void *from_host, int64_t bytes);

/* Copies up to GPU_INDICES of the host's numbers into the scratch memory. */
enum { GPU_INDICES = 1 << 18 };
const int64_t *queue_indices(device *d, const int64_t *numbers, int64_t count);

RSP_END_DECLARATIONS
#endif
