/* Declares FSDP's exchanges as sends and receives between all ranks. Gradients are summed in rank order. */
#ifndef APP_DEVICE_TRANSFERS_H
#define APP_DEVICE_TRANSFERS_H

#include "device/device.h"

/* `group` transfers the device's memory. */
rsp_status transfers_start(device *d, rsp_group *group, const exchange *e);
rsp_status transfers_finish(device *d, rsp_group *group, const exchange *e);

#endif
