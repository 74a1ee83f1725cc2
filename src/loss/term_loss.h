/* What the formulas of loss/formulas.h take and give for one term. */
#ifndef RSP_LOSS_TERM_LOSS_H
#define RSP_LOSS_TERM_LOSS_H

#include <ringspan/objective.h>

/* The ratios are to the old policy and to the reference, and their logarithms are 0 if there is none. */
typedef struct rsp_term {
    double logprob, log_ratio, advantage, ref_log_ratio;
} rsp_term;

/* Before the term's weight. `slope` is the derivative of policy + kl_coef * kl by the log-prob. */
typedef struct rsp_term_loss {
    double policy, clipped, kl, slope;
} rsp_term_loss;

#endif
