/* Watches a rank from another thread. A host that waits for its GPU keeps using the processor, and so do the
 * threads of CUDA and NCCL, so the launch's own watchdog sees no fault here. */
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "gpu/gpu.h"
#include "os/atomic.h"
#include "os/message.h"

enum { SECONDS_AFTER_A_FAILURE = 10 };

static char first_cause[RSP_ERROR_BYTES];
static atomic_bool is_reported, has_cause;

void monitor_report_failure(const char *cause) {
    if (atomic_exchange(&is_reported, true)) return;
    snprintf(first_cause, sizeof first_cause, "%s", cause);
    has_cause = true;
}

static void check(void *context, bool is_blocked) {
    (void)is_blocked;
    gpu_device *gpu = context;
    const rsp_group *group = gpu->queue.table.group;
    int64_t passed = __atomic_load_n(&gpu->queue.passed, __ATOMIC_RELAXED);
    double clock = rsp_read_clock(gpu->monitor.owner_clock);
    bool is_connecting = gpu->is_connecting;
    bool has_work = is_connecting || passed < __atomic_load_n(&gpu->queue.marks, __ATOMIC_RELAXED);
    bool thread_is_fine = clock != gpu->clock || rsp_group_is_waiting(group) || rsp_group_degree(group) == 1;
    gpu->silence =
        passed != gpu->passed || (!has_work && thread_is_fine) ? 0 : gpu->silence + WATCHDOG_INTERVAL;
    gpu->passed = passed, gpu->clock = clock;
    if (has_cause) gpu->since_failure += WATCHDOG_INTERVAL;
    if (gpu->since_failure >= SECONDS_AFTER_A_FAILURE) {
        atomic_files_remove();
        message_print("%s", first_cause);
        _exit(EXIT_FAILURE);
    }
    /* A GPU also stands still when another rank is lost, whose own timeout must come first and name it. */
    double limit = (has_work ? 2 : 1) * gpu->monitor.timeout;
    if (gpu->silence < limit) return;
    const char *fault = is_connecting ? "has waited for NCCL to connect"
                        : has_work    ? "has seen its GPU finish no layer"
                                      : WATCHDOG_BLOCKED;
    watchdog_report(rsp_group_rank(group), fault, limit);
    _exit(EXIT_FAILURE);
}

rsp_status monitor_start(gpu_device *gpu) {
    return watchdog_start(&gpu->monitor, gpu->settings->timeout, check, gpu);
}
