/* What the C library and the Python package share of the objectives. loss/formulas.h has the arithmetic. */
#ifndef RSP_LOSS_OBJECTIVE_H
#define RSP_LOSS_OBJECTIVE_H

#include <ringspan/objective.h>

RSP_BEGIN_DECLARATIONS

/* The ratios are to the old policy and to the reference, and their logarithms are 0 if there is none. */
typedef struct rsp_term {
    double logprob, log_ratio, advantage, ref_log_ratio;
} rsp_term;

/* Before the term's weight. `slope` is the derivative of policy + kl_coef * kl by the log-prob. */
typedef struct rsp_term_loss {
    double policy, clipped, kl, slope;
} rsp_term_loss;

/* Which of rsp_loss_inputs a caller has. Without terms or samples it may leave their arrays out. */
typedef struct rsp_given_inputs {
    bool has_terms, has_samples;
    bool logprobs, entropy, ref_logprobs, advantages, term_advantages;
} rsp_given_inputs;

/* Fails if the objective needs an input that is missing, or cannot use one that is given. */
rsp_status rsp_check_given_inputs(const rsp_objective *objective, const rsp_given_inputs *given);

RSP_END_DECLARATIONS
#endif
