/* The objectives on arrays of doubles. rsp_loss, rsp_loss_gradients and the Python package all compute
 * through these functions. None of them allocates or talks to another rank. */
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

/* Each array has a value for each of `count` terms. An input that the objective does not need may be NULL. */
typedef struct rsp_term_arrays {
    int64_t count;
    const double *weights; /* under the reduction */
    const double *logprobs, *entropy, *old_logprobs, *ref_logprobs, *advantages;
    double *d_logprobs, *d_entropy;
} rsp_term_arrays;

/* Adds the terms to all of `sums` but the loss, in order, and writes their gradients. GSPO's policy loss is
 * left to rsp_add_samples. */
void rsp_add_terms(const rsp_objective *objective, const rsp_term_arrays *terms, rsp_metrics *sums);

/* Each array has a value for each of `count` samples, over all ranks. */
typedef struct rsp_sample_arrays {
    int64_t count;
    const double *targets; /* the number of its terms */
    const double *weights; /* of each of its terms */
    const double *log_ratio_sums, *advantages;
    double *losses, *d_logprobs; /* what each of its terms adds to the loss, and to its own gradient */
} rsp_sample_arrays;

/* Adds GSPO's policy loss and clipped share to `sums`. Every rank has all samples, so these need no exchange.
 */
void rsp_add_samples(const rsp_objective *objective, const rsp_sample_arrays *samples, rsp_metrics *sums);

/* The loss that the other metrics add up to. */
double rsp_total_loss(const rsp_objective *objective, const rsp_metrics *sums);

#endif
