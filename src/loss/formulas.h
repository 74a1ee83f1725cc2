/* The formulas of the objectives, for one term. docs/objectives.md states them. They are valid C and CUDA, so
 * the CPU and the GPU use the same ones. */
#ifndef RSP_LOSS_FORMULAS_H
#define RSP_LOSS_FORMULAS_H

#include <math.h>
#include <ringspan/objective.h>

#include "base/integer.h"
#include "loss/term_loss.h"

/* One part of a term's loss, and its derivative by the log-prob. */
typedef struct rsp_loss_part {
    double value, slope;
    bool clipped;
} rsp_loss_part;

RSP_INLINE rsp_loss_part rsp_loss_part_of(double value, double slope, bool clipped) {
    rsp_loss_part part = {value, slope, clipped};
    return part;
}

/* PPO's clipped loss. Where a clip holds, the ratio is not used at all, so one that overflows does no harm.
 */
RSP_INLINE rsp_loss_part rsp_clipped_loss(const rsp_objective *o, double log_ratio, double advantage) {
    if (advantage == 0) return rsp_loss_part_of(0, 0, false);
    double ratio = exp(log_ratio);
    double lowest = advantage < 0 ? 1 - o->clip_low : 0;
    double highest = advantage > 0 ? 1 + o->clip_high : o->dual_clip > 0 ? o->dual_clip : INFINITY;
    if (ratio < lowest) return rsp_loss_part_of(-advantage * lowest, 0, true);
    if (ratio > highest) return rsp_loss_part_of(-advantage * highest, 0, true);
    return rsp_loss_part_of(-advantage * ratio, -advantage * ratio, false);
}

/* The policy loss of a term by itself. It is 0 under GSPO, whose ratio is that of the term's whole sample. */
RSP_INLINE rsp_loss_part rsp_policy_loss(const rsp_objective *o, double logprob, double log_ratio,
                                         double advantage) {
    switch (o->kind) {
    case RSP_OBJECTIVE_LM: return rsp_loss_part_of(-logprob, -1, false);
    case RSP_OBJECTIVE_GRPO: return rsp_clipped_loss(o, log_ratio, advantage);
    default: return rsp_loss_part_of(0, 0, false);
    }
}

/* `k` is the log-prob minus the reference policy's. */
RSP_INLINE rsp_loss_part rsp_kl_estimate(rsp_kl_estimator estimator, double k) {
    switch (estimator) {
    case RSP_KL_K1: return rsp_loss_part_of(k, 1, false);
    case RSP_KL_K2: return rsp_loss_part_of(k * k / 2, k, false);
    default: return rsp_loss_part_of(expm1(-k) + k, -expm1(-k), false);
    }
}

RSP_INLINE rsp_term_loss rsp_loss_of_term(const rsp_objective *o, rsp_term term) {
    rsp_loss_part policy = rsp_policy_loss(o, term.logprob, term.log_ratio, term.advantage);
    rsp_loss_part kl = rsp_kl_estimate(o->kl_estimator, term.ref_log_ratio);
    rsp_term_loss loss = {policy.value, policy.clipped ? 1.0 : 0.0, kl.value,
                          policy.slope + (o->kl_coef > 0 ? o->kl_coef * kl.slope : 0)};
    return loss;
}

/* Term i of the inputs, which belongs to this sample. */
RSP_INLINE rsp_term rsp_term_at(const rsp_loss_inputs *in, int64_t i, int64_t sample) {
    double logprob = in->logprobs[i];
    rsp_term term = {logprob, logprob - (in->old_logprobs ? in->old_logprobs[i] : logprob),
                     in->advantages        ? in->advantages[sample]
                     : in->term_advantages ? in->term_advantages[i]
                                           : 0,
                     in->ref_logprobs ? logprob - in->ref_logprobs[i] : 0};
    return term;
}

/* Adds term i to all of `sums` but the loss, and returns the gradient of its log-prob. */
RSP_INLINE double rsp_add_term(const rsp_objective *o, const rsp_loss_inputs *in, int64_t i, int64_t sample,
                               double weight, rsp_metrics *sums) {
    rsp_term term = rsp_term_at(in, i, sample);
    rsp_term_loss loss = rsp_loss_of_term(o, term);
    sums->policy += weight * loss.policy;
    sums->clipped += weight * loss.clipped;
    sums->kl += weight * loss.kl;
    sums->entropy += in->entropy ? weight * in->entropy[i] : 0;
    sums->abs_log_ratio += weight * fabs(term.log_ratio);
    return weight * loss.slope;
}

/* Adds GSPO's policy loss for so many terms of a sample, and returns the gradient of each one's log-prob. */
RSP_INLINE double rsp_add_sample(const rsp_objective *o, double mean_log_ratio, double advantage,
                                 double terms, double weight, rsp_metrics *sums) {
    rsp_loss_part policy = rsp_clipped_loss(o, mean_log_ratio, advantage);
    sums->policy += terms * weight * policy.value;
    sums->clipped += terms * weight * policy.clipped;
    return weight * policy.slope;
}

RSP_INLINE double rsp_total_loss(const rsp_objective *o, const rsp_metrics *sums) {
    return sums->policy + (o->kl_coef > 0 ? o->kl_coef * sums->kl : 0) - o->entropy_coef * sums->entropy;
}

/* The weight of each term of a sample that has so many. */
RSP_INLINE double rsp_term_weight(rsp_reduction reduction, int64_t step_count, int64_t sample_targets) {
    return 1 / ((reduction == RSP_REDUCE_SAMPLE ? (double)sample_targets : 1) * (double)step_count);
}

#endif
