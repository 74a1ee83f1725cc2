/* The check of an objective's inputs, which the Python package uses too. */
#ifndef RSP_LOSS_OBJECTIVE_H
#define RSP_LOSS_OBJECTIVE_H

#include <ringspan/objective.h>

/* Which of rsp_loss_inputs a caller has. Without terms or samples it may leave their arrays out. */
typedef struct rsp_given_inputs {
    bool has_terms, has_samples;
    bool logprobs, entropy, ref_logprobs, advantages, term_advantages;
} rsp_given_inputs;

/* Fails if the objective needs an input that is missing, or cannot use one that is given. */
rsp_status rsp_check_given_inputs(const rsp_objective *objective, const rsp_given_inputs *given);

#endif
