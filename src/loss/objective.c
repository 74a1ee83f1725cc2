/* The objectives. All that crosses ranks is their metrics, and GSPO's log-ratio for each sample. */
#include <math.h>
#include <ringspan/objective.h>

#include "base/integer.h"
#include "base/memory.h"
#include "core/options.h"
#include "loss/terms.h"

/* A value, and its derivative by the log-prob. */
typedef struct curve {
    double value, slope;
    bool clipped;
} curve;

/* Where a clip holds, the ratio is not used at all, so one that overflows does no harm. */
static curve clipped_loss(const rsp_objective *o, double log_ratio, double advantage) {
    if (advantage == 0) return (curve){0};
    double ratio = exp(log_ratio);
    double lowest = advantage < 0 ? 1 - o->clip_low : 0;
    double highest = advantage > 0 ? 1 + o->clip_high : o->dual_clip > 0 ? o->dual_clip : INFINITY;
    if (ratio < lowest) return (curve){-advantage * lowest, 0, true};
    if (ratio > highest) return (curve){-advantage * highest, 0, true};
    return (curve){-advantage * ratio, -advantage * ratio, false};
}

static curve divergence(rsp_kl_estimator estimator, double k) {
    switch (estimator) {
    case RSP_KL_K1: return (curve){.value = k, .slope = 1};
    case RSP_KL_K2: return (curve){.value = k * k / 2, .slope = k};
    default: return (curve){.value = expm1(-k) + k, .slope = -expm1(-k)};
    }
}

/* Adds a term to `sums`, and writes its gradients. */
static void add_term(const rsp_terms *terms, const rsp_objective *o, const rsp_loss_inputs *in, int64_t i,
                     float *d_logprobs, float *d_entropy, rsp_metrics *sums) {
    int64_t sample = terms->summary.sample_of[i];
    double weight = rsp_term_weight(terms, o->reduction, o->step_count, sample), logprob = in->logprobs[i];
    double log_ratio = logprob - (in->old_logprobs ? in->old_logprobs[i] : logprob);
    curve policy = {0}, kl = {0};
    if (o->kind == RSP_OBJECTIVE_LM) policy = (curve){.value = -logprob, .slope = -1};
    if (o->kind == RSP_OBJECTIVE_GRPO)
        policy = clipped_loss(o, log_ratio, in->advantages ? in->advantages[sample] : in->term_advantages[i]);
    if (in->ref_logprobs) kl = divergence(o->kl_estimator, logprob - in->ref_logprobs[i]);
    sums->policy += weight * policy.value;
    sums->clipped += weight * policy.clipped;
    sums->kl += weight * kl.value;
    sums->entropy += in->entropy ? weight * in->entropy[i] : 0;
    sums->abs_log_ratio += weight * fabs(log_ratio);
    double slope = policy.slope + (o->kl_coef > 0 ? o->kl_coef * kl.slope : 0);
    if (d_logprobs) d_logprobs[i] = (float)(weight * slope);
    if (d_entropy) d_entropy[i] = (float)(-weight * o->entropy_coef);
}

/* GSPO's policy term. Every rank has all samples' ratios, so the metrics need no further exchange. */
static void add_samples(const rsp_terms *terms, const rsp_objective *o, const float *advantages,
                        const float *log_ratios, float *d_logprobs, rsp_metrics *sums) {
    const rsp_terms_summary *s = &terms->summary;
    for (int64_t sample = 0, i = 0; sample < s->samples; sample++) {
        double targets = (double)s->sample_targets[sample];
        if (targets == 0) continue;
        double weight = rsp_term_weight(terms, o->reduction, o->step_count, sample);
        curve policy = clipped_loss(o, log_ratios[sample] / targets, advantages[sample]);
        sums->policy += targets * weight * policy.value;
        sums->clipped += targets * weight * policy.clipped;
        for (; d_logprobs && i < s->count && s->sample_of[i] == sample; i++)
            d_logprobs[i] += (float)(weight * policy.slope);
    }
}

static rsp_status take_objective(const rsp_objective *given, rsp_objective *o) {
    const rsp_objective usual = RSP_OBJECTIVE_DEFAULTS;
    *o = usual;
    RSP_TRY(rsp_take_options(o, given, "RSP_OBJECTIVE_DEFAULTS"));
    if ((unsigned)o->kind > RSP_OBJECTIVE_GSPO || (unsigned)o->kl_estimator > RSP_KL_K3)
        return RSP_FAIL(RSP_INVALID, "%d is not an objective, or %d no KL estimator", (int)o->kind,
                        (int)o->kl_estimator);
    if (!(o->clip_low >= 0 && o->clip_high >= 0))
        return RSP_FAIL(RSP_INVALID, "the clips are %g and %g, but must be at least 0", o->clip_low,
                        o->clip_high);
    if (!(o->dual_clip == 0 || o->dual_clip > 1))
        return RSP_FAIL(RSP_INVALID, "the dual clip is %g, but must be above 1", o->dual_clip);
    if (!(o->kl_coef >= 0 && isfinite(o->kl_coef) && isfinite(o->entropy_coef)))
        return RSP_FAIL(RSP_INVALID,
                        "the KL coefficient (%g) must be at least 0, and it and the entropy's (%g) finite",
                        o->kl_coef, o->entropy_coef);
    if (o->kind == RSP_OBJECTIVE_LM &&
        (o->clip_low != usual.clip_low || o->clip_high != usual.clip_high || o->dual_clip != 0))
        return RSP_FAIL(RSP_INVALID, "the lm objective has no ratio to clip; choose grpo or gspo");
    return RSP_OK;
}

rsp_status rsp_objective_check(const rsp_objective *objective) {
    return take_objective(objective, &(rsp_objective){0});
}

static rsp_status check_present(const rsp_terms_summary *s, const rsp_objective *o,
                                const rsp_loss_inputs *in) {
    const char *problem = NULL;
    if (s->count > 0 && !in->logprobs) problem = "the log-probs are NULL";
    if (s->count > 0 && o->kl_coef > 0 && !in->ref_logprobs) problem = "a KL coefficient needs ref_logprobs";
    if (s->count > 0 && o->entropy_coef != 0 && !in->entropy)
        problem = "an entropy coefficient needs the entropy";
    if (o->kind == RSP_OBJECTIVE_LM && (in->advantages || in->term_advantages))
        problem = "the lm objective takes no advantages; choose grpo or gspo";
    if (o->kind == RSP_OBJECTIVE_GRPO && s->count > 0 && !in->advantages == !in->term_advantages)
        problem = "grpo needs advantages either by sample or by term";
    if (o->kind == RSP_OBJECTIVE_GSPO && s->samples > 0 && (!in->advantages || in->term_advantages))
        problem = "gspo needs advantages by sample, not by term";
    return problem ? RSP_FAIL(RSP_INVALID, "%s", problem) : RSP_OK;
}

static rsp_status check_finite(const rsp_terms_summary *s, const rsp_loss_inputs *in) {
    const struct {
        const char *name;
        const float *values;
        bool by_sample;
    } constants[] = {{"old_logprobs", in->old_logprobs, false},
                     {"ref_logprobs", in->ref_logprobs, false},
                     {"advantages", in->advantages, true},
                     {"term_advantages", in->term_advantages, false}};
    for (int64_t n = 0; n < RSP_COUNT(constants); n++) {
        for (int64_t i = 0; constants[n].values && i < s->count; i++) {
            float value = constants[n].values[constants[n].by_sample ? s->sample_of[i] : i];
            if (!isfinite(value))
                return RSP_FAIL(RSP_INVALID, "%s has %g on an unmasked token of sample %" PRId64,
                                constants[n].name, value, s->sample_of[i]);
        }
    }
    return RSP_OK;
}

enum { OBJECTIVE_ITEMS = 10 };

static rsp_status take_inputs(const rsp_terms *terms, const rsp_objective *given, const rsp_loss_inputs *in,
                              rsp_objective *o) {
    if (!terms || !in) return RSP_FAIL(RSP_INVALID, "the %s are NULL", terms ? "inputs" : "terms");
    RSP_TRY(take_objective(given, o));
    RSP_TRY(rsp_take_reduction(terms, o->reduction, &o->step_count));
    return check_present(&terms->summary, o, in);
}

rsp_status rsp_loss_gradients(const rsp_terms *terms, const rsp_objective *objective,
                              const rsp_loss_inputs *inputs, int64_t start, int64_t end, float *d_logprobs,
                              float *d_entropy) {
    rsp_objective o;
    RSP_TRY(take_inputs(terms, objective, inputs, &o));
    if (o.kind == RSP_OBJECTIVE_GSPO)
        return RSP_FAIL(RSP_UNSUPPORTED, "a gradient of gspo needs the whole sample; use rsp_loss");
    if (start < 0 || end > terms->summary.count)
        return RSP_FAIL(RSP_INVALID, "this rank has %" PRId64 " terms, not [%" PRId64 ", %" PRId64 ")",
                        terms->summary.count, start, end);
    for (int64_t i = start; i < end; i++)
        add_term(terms, &o, inputs, i, d_logprobs, d_entropy, &(rsp_metrics){0});
    return RSP_OK;
}

static rsp_status take_collective_inputs(const rsp_terms *terms, const rsp_objective *given,
                                         const rsp_loss_inputs *in, rsp_objective *o, rsp_check_item *items) {
    RSP_TRY(take_inputs(terms, given, in, o));
    int64_t advantage_bytes = in->advantages ? terms->summary.samples * (int64_t)sizeof(float) : 0;
    const rsp_check_item own[OBJECTIVE_ITEMS] = {
        {"the objective", RSP_ITEM_HASH, .hash = o->kind},
        {"the reduction", RSP_ITEM_HASH, .hash = o->reduction},
        {"step_count", RSP_ITEM_INTEGER, .integer = o->step_count},
        {"the low clip", RSP_ITEM_REAL, .real = o->clip_low},
        {"the high clip", RSP_ITEM_REAL, .real = o->clip_high},
        {"the dual clip", RSP_ITEM_REAL, .real = o->dual_clip},
        {"the KL estimator", RSP_ITEM_HASH, .hash = o->kl_estimator},
        {"the KL coefficient", RSP_ITEM_REAL, .real = o->kl_coef},
        {"the entropy coefficient", RSP_ITEM_REAL, .real = o->entropy_coef},
        {"the advantages", RSP_ITEM_HASH, .hash = rsp_hash_bytes(0, in->advantages, advantage_bytes)},
    };
    memcpy(items, own, sizeof own);
    return check_finite(&terms->summary, in);
}

rsp_status rsp_loss(rsp_group *group, const rsp_terms *terms, const rsp_objective *objective,
                    const rsp_loss_inputs *in, float *d_logprobs, float *d_entropy, rsp_metrics *metrics) {
    rsp_objective o = RSP_OBJECTIVE_DEFAULTS;
    rsp_check_item items[RSP_TERMS_ITEMS + OBJECTIVE_ITEMS];
    union {
        rsp_metrics named;
        double all[sizeof(rsp_metrics) / sizeof(double)];
    } sums = {0};
    float *log_ratios = NULL;
    rsp_status status = rsp_terms_check_items(group, terms, "rsp_loss", items);
    if (status == RSP_OK) status = take_collective_inputs(terms, objective, in, &o, items + RSP_TERMS_ITEMS);
    if (status == RSP_OK && o.kind == RSP_OBJECTIVE_GSPO) status = rsp_new_sample_buffer(terms, &log_ratios);
    for (int64_t i = 0; status == RSP_OK && i < terms->summary.count; i++)
        add_term(terms, &o, in, i, d_logprobs, d_entropy, &sums.named);
    /* A rank without terms may pass any array as NULL, so the ranks count who has this one, in the loss's
     * place. */
    if (status == RSP_OK && in->old_logprobs) sums.named.loss = (double)terms->summary.count;
    RSP_TRY_OR_DONE(rsp_check_and_sum(group, status, items, RSP_COUNT(items), sums.all, RSP_COUNT(sums.all)));
    if (sums.named.loss != 0 && sums.named.loss != (double)terms->summary.targets)
        RSP_TRY_OR_DONE(RSP_FAIL(RSP_MISMATCH, "only some of the ranks with terms have old_logprobs"));
    if (log_ratios) {
        const float *old = in->old_logprobs ? in->old_logprobs : in->logprobs;
        RSP_TRY_OR_DONE(rsp_sum_samples(group, terms, in->logprobs, old, log_ratios));
        add_samples(terms, &o, in->advantages, log_ratios, d_logprobs, &sums.named);
    }
    rsp_metrics *m = &sums.named;
    m->loss = m->policy + (o.kl_coef > 0 ? o.kl_coef * m->kl : 0) - o.entropy_coef * m->entropy;
    if (metrics) *metrics = *m;
done:
    free(log_ratios);
    return status;
}
