/* The check of an objective's inputs, which the GPU's objectives and the Python package use too. */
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

/* Checks all of a call's arguments, and gives the objective with its defaults and its step_count. */
rsp_status rsp_take_loss_inputs(const rsp_terms *terms, const rsp_objective *given, const rsp_loss_inputs *in,
                                rsp_objective *objective);

/* Fails unless terms [start, end) can have their gradients by themselves. */
rsp_status rsp_check_term_range(const rsp_terms *terms, const rsp_objective *objective, int64_t start,
                                int64_t end);

#endif
