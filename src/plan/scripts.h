/* What the simulator keeps of a rank's pass: its kernels' seconds, and its transfers with their partners. */
#ifndef RSP_PLAN_SCRIPTS_H
#define RSP_PLAN_SCRIPTS_H

#include "plan/steps.h"

typedef struct rsp_action {
    rsp_step_kind kind; /* RSP_ATTEND, RSP_LAUNCH or RSP_WAIT */
    int32_t exchanges;  /* so many are launched, or have ended, after it */
    double seconds;
} rsp_action;

/* It is small, as there are millions. */
typedef struct rsp_scripted_transfer {
    int32_t exchange, partner; /* the partner is an index among the peer's */
    float bytes;
    int16_t peer;
    bool is_send;
    int8_t links_left; /* of a send, while it is simulated */
} rsp_scripted_transfer;
_Static_assert(RSP_MAX_DEGREE <= INT16_MAX, "a peer fits its field");

typedef struct rsp_script {
    RSP_LIST(rsp_action) actions;
    rsp_scripted_transfer *transfers;
    int64_t transfer_count;
    int32_t *by_peer; /* the transfers' indices: the receives by peer, and then the sends */
    int64_t receive_count;
} rsp_script;

/* `script` starts zeroed, and is to be freed after a failure too. */
rsp_status rsp_script_write(const rsp_plan *plan, bool backward, double flops, rsp_script *script);
void rsp_script_free(rsp_script *script);

/* Gives every transfer of all ranks its partner, or fails if one has none. */
rsp_status rsp_scripts_match(rsp_script *scripts, int degree);

#endif
