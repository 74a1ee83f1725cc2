/* A plan that builds can still be wrong on a given card, driver and cuDNN. */
#ifndef RSP_CUDA_SELF_CHECK_H
#define RSP_CUDA_SELF_CHECK_H

#include "cuda/card.h"
#include "cuda/link.h"

/* Runs each kind of kernel that `loaded` uses and that has not passed yet on a tiny case, forward and
 * backward, and compares it with the CPU's. It talks to no peer. */
rsp_status rsp_self_check(rsp_card *card, rsp_link *link, const rsp_loaded *loaded);

#endif
