/* GPUs and their memory. */
#include <string.h>

#include "emulator/streams.h"
#include "support/numbers.h"

enum { GPUS = 16 };

typedef struct allocation {
    char *data;
    int64_t bytes;
    int gpu;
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

int gpu_of(const void *data, int64_t bytes) {
    const allocation *a = find(data, bytes);
    return a ? a->gpu : -1;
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

static bool attempt_move(void *argument, bool force) {
    const move *m = argument;
    (void)force;
    return (m->from ? memcpy(m->to, m->from, m->bytes) : memset(m->to, m->value, m->bytes)) != NULL;
}

int emulated_capability(void) {
    const char *name = getenv("RINGSPAN_EMULATED_GPU");
    if (settings.capability) return settings.capability;
    return !name || strcmp(name, "sm_90") == 0 ? 90 : strcmp(name, "sm_80") == 0 ? 80 : 0;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorUnknown: return "a planted error";
    case cudaErrorLaunchFailure: return "a fault in a kernel";
    case cudaErrorNoDevice: return "RINGSPAN_EMULATED_GPU must be sm_90 or sm_80";
    default: return "a misuse";
    }
}

cudaError_t cudaGetDeviceCount(int *count) { return *count = GPUS, cudaSuccess; }

cudaError_t cudaGetDevice(int *gpu) {
    MAY_FAIL(cudaErrorUnknown);
    return *gpu = current_gpu, emulated_capability() ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int gpu) {
    MAY_FAIL(cudaErrorUnknown);
    return current_gpu = gpu, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
    MAY_FAIL(cudaErrorUnknown);
    const int values[] = {emulated_capability() / 10, emulated_capability() % 10,
                          settings.sms ? settings.sms : EMULATED_SMS};
    *value = values[attribute];
    return gpu < GPUS ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMallocAsync(void **data, size_t bytes, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    checking_stalls++;
    if (posix_memalign(data, 256, bytes)) return cudaErrorMemoryAllocation;
    lock_device();
    allocation *made = kept(sizeof *made);
    *made = (allocation){memset(*data, 0xff, bytes), (int64_t)bytes, stream->gpu, allocations};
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
    bool to_gpu = gpu_of(to, (int64_t)bytes) >= 0, from_gpu = gpu_of(from, (int64_t)bytes) >= 0;
    if (!from_gpu) from = memcpy(kept(bytes), from, bytes);
    unlock_device();
    checking_stalls += !to_gpu || !from_gpu;
    enum cudaMemcpyKind real = !from_gpu ? cudaMemcpyHostToDevice
                               : to_gpu  ? cudaMemcpyDeviceToDevice
                                         : cudaMemcpyDeviceToHost;
    if ((!to_gpu && !from_gpu) || (kind != cudaMemcpyDefault && kind != real)) return cudaErrorInvalidValue;
    return submit(stream, attempt_move, &(move){to, from, bytes, 0}, sizeof(move));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *data) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    attributes->device = gpu_of(data, 1);
    unlock_device();
    attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
    return cudaSuccess;
}
