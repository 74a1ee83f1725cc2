/* What a rank that computes on the CPU keeps between calls. */
#ifndef RSP_ATTENTION_ATTENTION_H
#define RSP_ATTENTION_ATTENTION_H

#include "attention/executor.h"
#include "kernel/kernel.h"

struct rsp_attention {
    rsp_group *group, *own_group;
    rsp_cpu *cpu;
    /* Both grow to the largest pass so far. */
    char *workspace;
    int64_t workspace_bytes;
    RSP_LIST(rsp_transfer) transfers;
};

/* Its context is an rsp_cpu. */
extern const rsp_device rsp_cpu_device;

/* Allocates what a pass needs. After it, only a transfer can fail. */
rsp_status rsp_reserve_pass(rsp_attention *attention, const rsp_pass *pass);

#endif
