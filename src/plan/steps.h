/* A plan's form: for each direction, a flat list of steps on views of tensors and buffers.
 * Whoever carries them out needs to know no mask, layout or strategy. */
#ifndef RSP_PLAN_STEPS_H
#define RSP_PLAN_STEPS_H

#include <ringspan/plan.h>

#include "base/half.h"
#include "plan/mask.h"

/* Where data lives: the caller's tensors, then the plan's buffers. */
typedef enum rsp_place {
    RSP_Q,
    RSP_K,
    RSP_V,
    RSP_OUT,
    RSP_LSE,
    RSP_D_OUT,
    RSP_D_LSE,
    RSP_DQ,
    RSP_DK,
    RSP_DV,
    RSP_TENSORS,
    /* Two of each, for even and odd stages. These eight are what the key budget limits. */
    RSP_KEYS_OUT = RSP_TENSORS,
    RSP_KEYS_IN = RSP_KEYS_OUT + 2,
    RSP_GRADIENTS_OUT = RSP_KEYS_IN + 2,
    RSP_GRADIENTS_IN = RSP_GRADIENTS_OUT + 2,
    RSP_SCRATCH = RSP_GRADIENTS_IN + 2, /* everything else, side by side */
    RSP_PLACES,
    RSP_KEYS_IN_ORDER = RSP_GRADIENTS_OUT, /* in an exact forward pass, which has no gradients */
} rsp_place;

/* [tokens, heads, width], from a first token and head of a tensor or a buffer. */
typedef struct rsp_view {
    rsp_place place;
    rsp_type type;
    int64_t tokens, heads, width;
    int64_t first_token, first_head;
    /* In a buffer: the byte at which token 0 and head 0 would lie, and the strides. A tensor has its own. */
    int64_t offset, token_stride, head_stride;
} rsp_view;

/* All of one of the caller's tensors. */
rsp_view rsp_tensor_view(const rsp_shape *shape, int64_t tokens, rsp_place tensor);

static inline rsp_view rsp_view_tokens(rsp_view view, int64_t first, int64_t count) {
    view.first_token += first, view.tokens = count;
    return view;
}

static inline rsp_view rsp_view_heads(rsp_view view, rsp_range heads) {
    view.first_head += heads.start, view.heads = rsp_length(heads);
    return view;
}

/* The bytes of its buffer from a view's first element to its last. What is sent has no gaps. */
static inline rsp_range rsp_view_bytes(rsp_view view) {
    int64_t first = view.first_token * view.token_stride + view.first_head * view.head_stride;
    int64_t count = view.tokens && view.heads ? (view.tokens - 1) * view.token_stride +
                                                    (view.heads - 1) * view.head_stride + view.width
                                              : 0;
    int64_t size = rsp_type_bytes(view.type);
    return (rsp_range){view.offset + first * size, view.offset + (first + count) * size};
}

/* Each kind with its views, in order, and with what its `items` index. */
typedef enum rsp_step_kind {
    RSP_CLEAR,      /* to */
    RSP_PACK,       /* to, from; runs of rows of `from`, copied one behind the other */
    RSP_ACCUMULATE, /* to, from; runs of rows of `to`, to which the rows of `from` are added one by one */
    RSP_SEND,       /* a buffer's view; its one transfer */
    RSP_RECEIVE,    /* the same */
    RSP_LAUNCH,     /* no view; the transfers since the last launch, which are one exchange */
    RSP_WAIT,       /* no view; transfers */
    RSP_ATTEND,     /* q, k, v, out, statistics, and in backward dq, dk, dv, as in rsp_attend; blocks */
    RSP_FINISH,     /* sums, statistics, out, lse: ends the forward pass */
    RSP_PREPARE,    /* out, d_out, lse, d_lse, statistics: starts the backward pass */
    RSP_STEP_KINDS,
} rsp_step_kind;

enum { RSP_MOST_VIEWS = 8 };

typedef struct rsp_step {
    rsp_step_kind kind;
    int peer;
    rsp_range views, items;
} rsp_step;

/* One direction. Transfers are numbered as they start. Between two ranks they match in that order.
 * All ranks cut them into exchanges at the same points, so a transport may hold them back until their launch,
 * and may finish one exchange before it begins the next, as NCCL does. */
typedef struct rsp_pass {
    RSP_LIST(rsp_step) steps;
    RSP_LIST(rsp_view) views;
    rsp_range_list runs;
    rsp_block_list blocks;
    int64_t transfers;
    int64_t buffer_bytes[RSP_PLACES]; /* multiples of a cache line */
    /* While it is planned: the bytes received from each peer and sent to it, and whether those and the
     * buffers' are all that is wanted. It then gets no steps and no blocks. */
    int64_t (*bytes_by_peer)[2];
    bool is_only_counted;
} rsp_pass;

/* The buffers lie in a row, in the order of their places. */
static inline int64_t rsp_buffer_start(const rsp_pass *pass, rsp_place buffer) {
    int64_t start = 0;
    for (rsp_place before = RSP_TENSORS; before < buffer; before++) start += pass->buffer_bytes[before];
    return start;
}

static inline int64_t rsp_workspace_bytes(const rsp_pass *pass) { return rsp_buffer_start(pass, RSP_PLACES); }

struct rsp_plan {
    rsp_mask *mask;
    uint64_t layout_hash, routes_hash; /* the second is 0 unless keys are relayed */
    int rank, degree;
    rsp_shape shape;
    int64_t key_budget;
    bool exact;
    int64_t first_head; /* of those that this rank computes */
    rsp_pass forward, backward;
    rsp_plan_summary summary;
};

/* Appending steps. One that would do nothing is left out. */
rsp_status rsp_add_step(rsp_pass *pass, rsp_step_kind kind, const rsp_view *views, int64_t view_count,
                        rsp_range items);
rsp_status rsp_add_clear(rsp_pass *pass, rsp_view to);
rsp_status rsp_add_copy(rsp_pass *pass, rsp_view to, rsp_view from);
rsp_status rsp_add_transfer(rsp_pass *pass, rsp_step_kind kind, int64_t peer, rsp_view view);
rsp_status rsp_add_launch(rsp_pass *pass, int64_t first_transfer);
rsp_status rsp_add_wait(rsp_pass *pass, rsp_range transfers);

/* A new dense view at byte `*used` of a buffer, which grows to hold it. Advances `*used`. */
rsp_view rsp_take_view(rsp_pass *pass, rsp_place buffer, int64_t *used, rsp_type type, int64_t tokens,
                       int64_t heads, int64_t width);
rsp_view rsp_take_scratch(rsp_pass *pass, rsp_type type, int64_t tokens, int64_t heads, int64_t width);

void rsp_pass_free(rsp_pass *pass);

#endif
