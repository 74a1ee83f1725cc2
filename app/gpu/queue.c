/* Leaves marks on the stream, orders streams, and copies from the host through pinned memory. */
#include "gpu/queue.h"

#include <math.h>

#include "base/clock.h"

enum { PART_BYTES = GPU_STAGING_BYTES / STAGING_PARTS };

rsp_status queue_failure(const gpu_queue *q) {
    if (q->failure.status == RSP_OK) return RSP_OK;
    return RSP_FAIL(q->failure.status, "on the GPU of rank %d, %s", rsp_group_rank(q->table.group),
                    q->failure.error);
}

static void pass_mark(void *passed) { __atomic_add_fetch((int64_t *)passed, 1, __ATOMIC_RELEASE); }

int64_t queue_mark(gpu_queue *q) {
    QUEUE(q, cudaLaunchHostFunc, q->stream, pass_mark, &q->passed);
    return __atomic_add_fetch(&q->marks, 1, __ATOMIC_RELAXED);
}

/* After a fault in a kernel no mark is passed, and only the query tells of it. */
bool queue_has_passed(gpu_queue *q, int64_t mark, double seconds) {
    for (double start = rsp_seconds(); __atomic_load_n(&q->passed, __ATOMIC_ACQUIRE) < mark;) {
        cudaError_t state = cudaStreamQuery(q->stream);
        if (state != cudaErrorNotReady) rsp_keep(&q->failure, rsp_from_cuda(state, "work on the GPU"));
        if (q->failure.status != RSP_OK || rsp_seconds() > start + seconds) return false;
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    }
    return true;
}

void queue_order(gpu_queue *q, cudaStream_t later, cudaStream_t earlier, cudaEvent_t event) {
    QUEUE(q, cudaEventRecord, event, earlier);
    QUEUE(q, cudaStreamWaitEvent, later, event, 0);
}

/* The host waits here only if it is three parts ahead of the GPU, as while it loads a model. */
void queue_write(device *d, void *to, const void *from_host, int64_t bytes) {
    gpu_queue *q = queue_of(d);
    for (int64_t done = 0, count; done < bytes; done += count) {
        int64_t at = q->staged % GPU_STAGING_BYTES, part = at / PART_BYTES;
        if (!queue_has_passed(q, q->part_marks[part], INFINITY)) return;
        count = rsp_min(bytes - done, PART_BYTES - at % PART_BYTES);
        memcpy(q->staging + at, (const char *)from_host + done, (size_t)count);
        QUEUE(q, cudaMemcpyAsync, (char *)to + done, q->staging + at, (size_t)count, cudaMemcpyHostToDevice,
              q->stream);
        q->staged += count;
        if (q->staged % PART_BYTES == 0) q->part_marks[part] = queue_mark(q);
    }
}

const int64_t *queue_indices(device *d, const int64_t *numbers, int64_t count) {
    queue_write(d, queue_of(d)->scratch, numbers, count * (int64_t)sizeof *numbers);
    return (const int64_t *)queue_of(d)->scratch;
}
