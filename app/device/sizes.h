/* Declares the memory that a device takes for itself. A dry run needs this for a GPU in any build. */
#ifndef APP_DEVICE_SIZES_H
#define APP_DEVICE_SIZES_H

#include "device/device.h"

enum {
    GPU_SCRATCH_BYTES = 32 << 20, /* what cuBLAS asks for on Hopper */
    GPU_STAGING_BYTES = 32 << 20, /* pinned on the host, for writes */
    GPU_ALIGNMENT = 256,
    GPU_SOFTMAX_BYTES = 256, /* a row's target and statistics */
};

static inline rsp_type device_type(device_kind kind) { return kind == DEVICE_CPU ? RSP_F32 : RSP_BF16; }

/* Whether an exchange needs `received`. NCCL sums in place. */
static inline bool device_reduces_by_transfers(const device_settings *s) {
    return s->kind == DEVICE_CPU || s->gpus.ranks_each > 1;
}

/* A row of a chunk has its state, its logits in fp32 and their gradient in bf16. */
static inline int64_t gpu_head_row_bytes(int64_t hidden, int64_t vocabulary) {
    return 2 * rsp_round_up(hidden, GPU_ALIGNMENT) + 6 * rsp_round_up(vocabulary, GPU_ALIGNMENT) +
           GPU_SOFTMAX_BYTES;
}

/* Each chunk reads and writes the weight's whole gradient, so a short one is slow. */
static inline int64_t gpu_head_rows(int64_t hidden, int64_t vocabulary, int64_t targets) {
    enum { TILE = 256, MOST_ROWS = 4096 };
    int64_t fitting = ((int64_t)2 << 30) / gpu_head_row_bytes(hidden, vocabulary) / TILE * TILE;
    return rsp_min(rsp_clamp(fitting, TILE, MOST_ROWS), rsp_max(targets, 1));
}

static inline int64_t device_head_bytes(device_kind kind, int64_t hidden, int64_t vocabulary,
                                        int64_t targets) {
    return kind == DEVICE_CPU
               ? rsp_head_bytes(hidden, vocabulary, targets)
               : gpu_head_rows(hidden, vocabulary, targets) * gpu_head_row_bytes(hidden, vocabulary);
}

/* A rank's allowance for the code of cuBLAS, the plans' tables, and the buffers of two NCCL communicators. */
static inline int64_t gpu_overhead_bytes(const gpu_placement *gpus, int64_t ranks) {
    int64_t gibibyte = 1 << 30, has_nccl = ranks > 1 && gpus->ranks_each == 1;
    return GPU_SCRATCH_BYTES + gibibyte / gpus->ranks_each + 2 * gibibyte * has_nccl;
}

#endif
