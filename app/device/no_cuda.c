/* Stands in for app/gpu in a build without CUDA. */
#include <unistd.h>

#include "device/devices.h"

static rsp_status refuse(void) {
    return RSP_FAIL(RSP_UNSUPPORTED, "this build has no GPU device; run make with nvcc on the PATH and NCCL "
                                     "installed, or give --device cpu");
}

rsp_status gpu_open(const device_settings *settings, rsp_group *group, rsp_group *replica_group, device **d) {
    return (void)settings, (void)group, (void)replica_group, *d = NULL, refuse();
}

rsp_status gpu_place(const launch *l, gpu_placement *placement) { return (void)l, (void)placement, refuse(); }

bool gpu_is_present(void) { return access("/dev/nvidiactl", F_OK) == 0; }
