/* Between the emulator's two halves: the runtime, in C, queues a kernel, and the thread blocks, in C++, run
 * it. */
#ifndef TESTS_EMULATOR_LAUNCH_H
#define TESTS_EMULATOR_LAUNCH_H

#include <cuda_runtime_api.h>

RSP_BEGIN_DECLARATIONS

typedef void any_function(void);

typedef struct kernel_launch {
    any_function *kernel;
    void (*run_thread)(const struct kernel_launch *launch);
    unsigned blocks, threads_across, threads_down;
    size_t shared_bytes;
    int capability;
    uint64_t parameters[256];
} kernel_launch;

cudaError_t allow_shared_memory(any_function *kernel, int bytes);
cudaError_t queue_kernel(kernel_launch *launch, cudaStream_t stream);

/* One at a time. Returns NULL, or what the kernel did wrong. */
const char *run_kernel(const kernel_launch *launch);

/* From now on, the barrier, wait or fence on this line of a kernel's source does nothing. */
void remove_synchronization(const char *file, int line);

RSP_END_DECLARATIONS
#endif
