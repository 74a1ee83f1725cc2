/* Cards and their memory, and the library's jobs on rows. */
#include <string.h>

#include "checking/streams.h"
#include "cuda/rows.h"
#include "support/numbers.h"

enum { CARDS = 16 };

typedef struct allocation {
    char *data;
    int64_t bytes;
    int card;
    struct allocation *next;
} allocation;

static allocation *allocations;

static allocation *find(const void *data, int64_t bytes) {
    allocation *a = allocations;
    while (a &&
           ((uintptr_t)data < (uintptr_t)a->data || (uintptr_t)data + bytes > (uintptr_t)a->data + a->bytes))
        a = a->next;
    return a;
}

int card_of(const void *data, int64_t bytes) {
    const allocation *a = find(data, bytes);
    return a ? a->card : -1;
}

void forget_memory(void) {
    for (; allocations; allocations = allocations->next) free(allocations->data);
}

typedef struct move {
    void *to;
    const void *from; /* NULL fills with `value` */
    size_t bytes;
    int value;
} move;

static bool attempt_move(void *argument, bool demand) {
    const move *m = argument;
    (void)demand;
    return (m->from ? memcpy(m->to, m->from, m->bytes) : memset(m->to, m->value, m->bytes)) != NULL;
}

/* Backwards, since nothing may depend on the order. */
static bool attempt_rows(void *argument, bool demand) {
    const rsp_row_job *job = argument;
    (void)demand;
    for (int64_t token = job->tokens - 1; token >= 0; token--)
        for (int item = job->heads * job->pieces - 1; item >= 0; item--)
            rsp_do_item(job->op, job, token, item);
    return true;
}

cudaError_t rsp_launch_rows(cudaStream_t stream, const rsp_row_job *job) {
    MAY_FAIL(cudaErrorUnknown);
    return job->tokens * job->heads * job->pieces > 0 ? submit(stream, attempt_rows, job, sizeof *job)
                                                      : cudaErrorInvalidConfiguration;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's */
const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorUnknown ? "a planted error" : "a misuse";
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = CARDS, cudaSuccess; }

cudaError_t cudaGetDevice(int *card) {
    MAY_FAIL(cudaErrorUnknown);
    return *card = current_card, cudaSuccess;
}

cudaError_t cudaSetDevice(int card) {
    MAY_FAIL(cudaErrorUnknown);
    return current_card = card, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int card) {
    MAY_FAIL(cudaErrorUnknown);
    *value =
        attribute == cudaDevAttrComputeCapabilityMajor ? settings.capability / 10 : settings.capability % 10;
    return card < CARDS ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMallocAsync(void **data, size_t bytes, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    checking_stalls++;
    if (posix_memalign(data, 256, bytes)) return cudaErrorMemoryAllocation;
    lock_device();
    allocation *made = kept(sizeof *made);
    *made = (allocation){memset(*data, 0xff, bytes), (int64_t)bytes, stream->card, allocations};
    allocations = made, alive++;
    unlock_device();
    return cudaSuccess;
}

cudaError_t cudaFreeAsync(void *data, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    const allocation *a = find(data, 1);
    alive--;
    unlock_device();
    if (!a || a->data != data) return cudaErrorInvalidValue;
    return submit(stream, attempt_move, &(move){data, NULL, (size_t)a->bytes, 0xff}, sizeof(move));
}

cudaError_t cudaMemsetAsync(void *data, int value, size_t bytes, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    return submit(stream, attempt_move, &(move){data, NULL, bytes, value}, sizeof(move));
}

/* The host's memory is read at once, as CUDA does it, and written only when the stream gets there. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    if (bytes == 0) return cudaSuccess;
    lock_device();
    bool to_card = card_of(to, (int64_t)bytes) >= 0, from_card = card_of(from, (int64_t)bytes) >= 0;
    if (!from_card) from = memcpy(kept(bytes), from, bytes);
    unlock_device();
    checking_stalls += !to_card || !from_card;
    enum cudaMemcpyKind real = !from_card ? cudaMemcpyHostToDevice
                               : to_card  ? cudaMemcpyDeviceToDevice
                                          : cudaMemcpyDeviceToHost;
    if ((!to_card && !from_card) || (kind != cudaMemcpyDefault && kind != real)) return cudaErrorInvalidValue;
    return submit(stream, attempt_move, &(move){to, from, bytes, 0}, sizeof(move));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *data) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    attributes->device = card_of(data, 1);
    unlock_device();
    attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
    return cudaSuccess;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
