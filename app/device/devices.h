/* Declares the kinds of device, and how to open one. */
#ifndef APP_DEVICE_DEVICES_H
#define APP_DEVICE_DEVICES_H

#include "device/device.h"
#include "launch/launch.h"

/* Collective. It keeps the pointer to the settings. Close `*d` unless it is NULL, also after a failure. */
typedef rsp_status device_opener(const device_settings *settings, rsp_group *group, rsp_group *replica_group,
                                 device **d);
device_opener cpu_open, gpu_open;

/* app/gpu has gpu_open and these two. In a build without CUDA, no_cuda.c has. */

/* Collective over a launcher's processes. Finds the GPUs of this process's ranks. */
rsp_status gpu_place(const launch *l, gpu_placement *placement);

bool gpu_is_present(void);

#endif
