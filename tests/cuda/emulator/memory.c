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
    return a ? a->gpu : PAGEABLE;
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
    case cudaErrorMemoryAllocation: return "out of memory";
    default: return "a misuse";
    }
}

/* Of CUDA_VISIBLE_DEVICES it reads only how many it names. */
cudaError_t cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = !visible ? GPUS : *visible && *visible != '-';
    while (visible && (visible = strchr(visible, ','))) visible++, ++*count;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
    *properties =
        (struct cudaDeviceProp){"the emulator", gpu, emulated_capability() / 10, emulated_capability() % 10};
    return emulated_capability() ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *all_bytes) {
    return *free_bytes = *all_bytes = (size_t)80 << 30, cudaSuccess;
}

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

static cudaError_t allocate(void **data, size_t bytes, int gpu) {
    lock_device();
    int64_t *counted = gpu == PINNED ? &checking_counted.pinned : &checking_counted.allocated;
    bool fits = gpu == PINNED || settings.most_bytes == 0 || *counted + (int64_t)bytes <= settings.most_bytes;
    if (!fits || posix_memalign(data, 256, bytes)) return unlock_device(), cudaErrorMemoryAllocation;
    allocation *made = kept(sizeof *made);
    *made = (allocation){memset(*data, 0xff, bytes), (int64_t)bytes, gpu, allocations};
    allocations = made, alive++, *counted += (int64_t)bytes;
    unlock_device();
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **data, size_t bytes) { return allocate(data, bytes, PINNED); }

cudaError_t cudaFreeHost(void *data) {
    lock_device();
    bool is_pinned = gpu_of(data, 1) == PINNED;
    alive -= is_pinned;
    unlock_device();
    return is_pinned ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMallocAsync(void **data, size_t bytes, cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    checking_stalls++;
    return allocate(data, bytes, stream->gpu);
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

/* Pageable memory is read at once, for which CUDA may wait for the stream. All else is read and written only
 * when the stream gets there. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    if (bytes == 0) return cudaSuccess;
    lock_device();
    int target = gpu_of(to, (int64_t)bytes), source = gpu_of(from, (int64_t)bytes);
    bool to_gpu = target >= 0, from_gpu = source >= 0;
    if (source == PAGEABLE) from = memcpy(kept(bytes), from, bytes);
    if (source == PAGEABLE && stream && stream->follows_kernels) note_host_wait(stream);
    unlock_device();
    checking_stalls += target == PAGEABLE || source == PAGEABLE;
    if (to_gpu && from_gpu && target != source)
        return cudaErrorInvalidValue; /* pools are private to their GPU */
    enum cudaMemcpyKind real = !from_gpu ? cudaMemcpyHostToDevice
                               : to_gpu  ? cudaMemcpyDeviceToDevice
                                         : cudaMemcpyDeviceToHost;
    if ((!to_gpu && !from_gpu) || (kind != cudaMemcpyDefault && kind != real)) return cudaErrorInvalidValue;
    return submit(stream, attempt_move, &(move){to, from, bytes, 0}, sizeof(move));
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_gpu, const void *from, int from_gpu, size_t bytes,
                                cudaStream_t stream) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    bool is_valid = gpu_of(to, (int64_t)bytes) == to_gpu && gpu_of(from, (int64_t)bytes) == from_gpu;
    unlock_device();
    return is_valid ? submit(stream, attempt_move, &(move){to, from, bytes, 0}, sizeof(move))
                    : cudaErrorInvalidValue;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *data) {
    MAY_FAIL(cudaErrorUnknown);
    lock_device();
    attributes->device = gpu_of(data, 1);
    unlock_device();
    attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
    return cudaSuccess;
}
