/* A rank's share of a card: its stream, cuDNN's plans, and working memory. Memory is allocated and freed in
 * the stream's order, so neither waits for the card. */
#ifndef RSP_CUDA_CARD_H
#define RSP_CUDA_CARD_H

#include "attention/call.h"
#include "cuda/failure.h"
#include "cuda/lowered.h"

enum { RSP_CARD_ALIGNMENT = 256 };

typedef struct rsp_built {
    rsp_fused_shape shape;
    const rsp_fused_plan *plan;
    int64_t workspace_bytes;
} rsp_built;

typedef struct rsp_card {
    cudaStream_t stream;
    int capability;
    rsp_fused *fused;
    RSP_LIST(rsp_built) built;
    RSP_LIST(uint64_t) checked; /* the kinds of kernel that have passed the self-check */
    /* A pass's buffers, then its stand-in outputs, then one call's staged tensors, then cuDNN's workspace. It
     * grows to the largest pass so far. */
    char *memory;
    int64_t memory_bytes;
} rsp_card;

/* A plan that is ready to run there. */
typedef struct rsp_loaded {
    const rsp_plan *plan;
    rsp_scores scores;
    rsp_lowered lowered;
    char *tables; /* on the card */
    int64_t stand_in_bytes;
    rsp_transfer *transfers;
} rsp_loaded;

/* Both start zeroed, and are to be closed or unloaded also after a failure. Those add theirs to `failure`. */
rsp_status rsp_card_open(rsp_card *card, int number, cudaStream_t stream);
void rsp_card_close(rsp_card *card, rsp_failure *failure);
rsp_status rsp_card_load(rsp_card *card, const rsp_plan *plan, const rsp_scores *scores, rsp_loaded *loaded);
void rsp_card_unload(const rsp_card *card, rsp_loaded *loaded, rsp_failure *failure);

/* Queues a pass. If `failure` holds one, or gets one on the way, only the transfers go on, with NaN. */
void rsp_card_run(const rsp_card *card, const rsp_loaded *loaded, rsp_group *group, const rsp_call *call,
                  rsp_failure *failure);

/* Where a call's staged tensor starts among them. RSP_FUSED_TENSORS gives their end. */
int64_t rsp_staged_start(const rsp_fused_shape *shape, int tensor);

static inline int64_t rsp_stand_in_start(const rsp_pass *pass) {
    return rsp_round_up(rsp_workspace_bytes(pass), RSP_CARD_ALIGNMENT);
}

#endif
