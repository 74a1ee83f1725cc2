/* Finds the GPUs of a process's ranks, and their free memory. */
#include <stdlib.h>

#include "base/cuda_failure.h"
#include "base/memory.h"
#include "device/devices.h"

bool gpu_is_present(void) {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

/* A launcher's process takes the GPU with its number on the machine, of those that it sees. */
static rsp_status choose_gpus(const launch *l, gpu_placement *p) {
    int present = 0, earlier = 0, ranks = l->group ? 1 : launch_ranks(l);
    if (ranks > 1) {
        /* Loading a kernel waits for the GPU, where NCCL may be waiting for another thread. */
        setenv("CUDA_MODULE_LOADING", "EAGER", 0);
        /* NCCL would write straight into another thread's buffers, which only their own GPU has mapped. */
        setenv("NCCL_P2P_DIRECT_DISABLE", "1", 0);
    }
    cudaError_t error = cudaGetDeviceCount(&present);
    if (error != cudaSuccess || present == 0)
        return RSP_FAIL(RSP_UNSUPPORTED, "--device cuda finds no GPU, or no driver for CUDA %d (%s)",
                        CUDART_VERSION / 1000, cudaGetErrorString(error));
    for (int rank = 0; l->group && rank < rsp_group_rank(l->group); rank++)
        earlier += l->nodes[rank] == l->nodes[rsp_group_rank(l->group)];
    *p = (gpu_placement){.is_here = true, .first = earlier % present, .count = (int)rsp_min(ranks, present)};
    p->ranks_each = (int)rsp_divide_up(ranks, p->count), p->free_bytes = INT64_MAX;
    return RSP_OK;
}

static rsp_status survey(gpu_placement *p, uint64_t *identity) {
    for (int number = p->first; number < p->first + p->count; number++) {
        struct cudaDeviceProp gpu;
        size_t free_bytes, all_bytes;
        RSP_TRY(RSP_CUDA(cudaGetDeviceProperties, &gpu, number));
        if (gpu.major < 8)
            return RSP_FAIL(RSP_UNSUPPORTED, "GPU %d is sm_%d%d, but bf16 needs sm_80 or later", number,
                            gpu.major, gpu.minor);
        RSP_TRY(RSP_CUDA(cudaSetDevice, number));
        RSP_TRY(RSP_CUDA(cudaMemGetInfo, &free_bytes, &all_bytes));
        snprintf(p->name, sizeof p->name, "%.63s", gpu.name);
        p->free_bytes = rsp_min(p->free_bytes, (int64_t)free_bytes);
        *identity = rsp_hash_bytes(0, &gpu.uuid, sizeof gpu.uuid);
    }
    return RSP_OK;
}

/* NCCL refuses two ranks on one GPU, and processes cannot copy from each other's memory. */
static rsp_status check_own_gpu(rsp_group *group, uint64_t *identities) {
    int rank = rsp_group_rank(group);
    RSP_TRY(rsp_all_gather(group, identities, rsp_group_degree(group), sizeof *identities));
    for (int other = 0; other < rank; other++)
        if (identities[other] == identities[rank])
            return RSP_FAIL(
                RSP_INVALID,
                "ranks %d and %d would share a GPU, which only threads can; start a process for each GPU, "
                "or leave the launcher out",
                other, rank);
    return RSP_OK;
}

rsp_status gpu_place(const launch *l, gpu_placement *placement) {
    uint64_t *identities;
    rsp_status status = RSP_NEW(identities, launch_ranks(l));
    if (status == RSP_OK) status = choose_gpus(l, placement);
    if (status == RSP_OK) status = survey(placement, identities + (l->group ? rsp_group_rank(l->group) : 0));
    status = rsp_group_agree(l->group, status);
    if (status == RSP_OK && l->group) status = rsp_group_agree(l->group, check_own_gpu(l->group, identities));
    free(identities);
    return status;
}
