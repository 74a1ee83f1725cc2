/* Policy losses on shards. docs/objectives.md has the formulas. */
#ifndef RINGSPAN_OBJECTIVE_H
#define RINGSPAN_OBJECTIVE_H

#include <ringspan/terms.h>

RSP_BEGIN_DECLARATIONS

typedef enum rsp_objective_kind {
    RSP_OBJECTIVE_LM = 0, /* -log p */
    RSP_OBJECTIVE_GRPO,   /* PPO's clipped loss, with a ratio for each token */
    RSP_OBJECTIVE_GSPO,   /* the same, with a ratio for each sample */
} rsp_objective_kind;

/* With k = log p - ref: k, k^2 / 2, and exp(-k) - 1 + k. */
typedef enum rsp_kl_estimator { RSP_KL_K1 = 0, RSP_KL_K2, RSP_KL_K3 } rsp_kl_estimator;

/* loss = policy term + kl_coef KL - entropy_coef entropy. Start from RSP_OBJECTIVE_DEFAULTS. */
typedef struct rsp_objective {
    size_t size;
    rsp_objective_kind kind;
    rsp_reduction reduction;
    int64_t step_count;         /* as for rsp_reduce */
    double clip_low, clip_high; /* the ratio is clipped to [1 - low, 1 + high] */
    double dual_clip;           /* above 1: the most that the ratio counts under a negative advantage; or 0 */
    rsp_kl_estimator kl_estimator;
    double kl_coef, entropy_coef;
} rsp_objective;

#define RSP_OBJECTIVE_DEFAULTS \
    { sizeof(rsp_objective), RSP_OBJECTIVE_LM, RSP_REDUCE_TOKEN, 0, 0.2, 0.2, 0, RSP_KL_K3, 0, 0 }

/* Fails if a setting is out of range, as rsp_loss would. */
RSP_API rsp_status rsp_objective_check(const rsp_objective *objective);

/* By term, but for `advantages`. What the objective does not need may be NULL. */
typedef struct rsp_loss_inputs {
    const float *logprobs, *entropy;
    const float *old_logprobs; /* NULL for `logprobs` as constants */
    const float *ref_logprobs;
    const float *advantages;      /* [samples], the same on every rank */
    const float *term_advantages; /* in their place, for GRPO */
} rsp_loss_inputs;

/* Each over all ranks, under the objective's reduction. One whose input is missing is 0. */
typedef struct rsp_metrics {
    double loss, policy, kl, entropy;
    double clipped;       /* the share of terms whose policy gradient a clip removes */
    double abs_log_ratio; /* |log p - old|: 0 only if every ratio is exactly 1 */
} rsp_metrics;

/* Collective, also for a rank without terms. It costs one exchange of 56 bytes a rank, and for GSPO an
 * all-reduce of a float a sample. The gradients are by term, and may be NULL. Those of the parameters that
 * follow from them are to be summed over the ranks. */
RSP_API rsp_status rsp_loss(rsp_group *group, const rsp_terms *terms, const rsp_objective *objective,
                            const rsp_loss_inputs *inputs, float *d_logprobs, float *d_entropy,
                            rsp_metrics *metrics);

/* The gradients of rsp_loss for terms [start, end) alone, with no exchange: what the callback of
 * rsp_logprobs_fused needs. The arrays are whole. GSPO is refused, as its terms need their whole sample. */
RSP_API rsp_status rsp_loss_gradients(const rsp_terms *terms, const rsp_objective *objective,
                                      const rsp_loss_inputs *inputs, int64_t start, int64_t end,
                                      float *d_logprobs, float *d_entropy);

RSP_END_DECLARATIONS
#endif
