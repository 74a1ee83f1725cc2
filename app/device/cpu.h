/* Declares the CPU's device, which computes in fp32 and gives the same bits with any number of threads. */
#ifndef APP_DEVICE_CPU_H
#define APP_DEVICE_CPU_H

#include "device/device.h"

typedef struct cpu_device {
    device table;
    rsp_attention *attention;
    rsp_cpu *threads; /* attention's */
    rsp_head *head;
    const rsp_plan *plans[DEVICE_PLANS];
    const rsp_terms *terms;
} cpu_device;

static inline cpu_device *cpu_of(device *d) { return (cpu_device *)d; }

/* cpu_kernels.c has one of these for each instruction set. It fills in the operations that use vectors. */
typedef void cpu_kernels(device *table);

#endif
