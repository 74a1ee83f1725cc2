/* The objectives. All that crosses ranks is their metrics, and GSPO's log-ratio for each sample. */
#include "loss/objective.h"

#include "base/memory.h"
#include "base/range.h"
#include "core/options.h"
#include "loss/formulas.h"
#include "loss/terms.h"

/* Adds the terms to all of `sums` but the loss, in order, and writes their gradients. GSPO's policy loss is
 * left to add_samples. */
static void add_terms(const rsp_terms *terms, const rsp_objective *o, const rsp_loss_inputs *in,
                      rsp_range range, float *d_logprobs, float *d_entropy, rsp_metrics *sums) {
    for (int64_t i = range.start; i < range.end; i++) {
        int64_t sample = terms->summary.sample_of[i];
        double weight = rsp_term_weight(o->reduction, o->step_count, terms->summary.sample_targets[sample]);
        double slope = rsp_add_term(o, in, i, sample, weight, sums);
        if (d_logprobs) d_logprobs[i] = (float)slope;
        if (d_entropy) d_entropy[i] = (float)(-weight * o->entropy_coef);
    }
}

/* Adds GSPO's policy loss and its gradient. Every rank has all samples, so this needs no exchange. */
static void add_samples(const rsp_terms *terms, const rsp_objective *o, const float *advantages,
                        const float *log_ratio_sums, float *d_logprobs, rsp_metrics *sums) {
    const rsp_terms_summary *s = &terms->summary;
    for (int64_t sample = 0, term = 0; sample < s->samples; sample++) {
        double targets = (double)s->sample_targets[sample];
        if (targets == 0) continue;
        double slope =
            rsp_add_sample(o, log_ratio_sums[sample] / targets, advantages[sample], targets,
                           rsp_term_weight(o->reduction, o->step_count, s->sample_targets[sample]), sums);
        for (; d_logprobs && term < s->count && s->sample_of[term] == sample; term++)
            d_logprobs[term] += (float)slope;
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

rsp_status rsp_check_given_inputs(const rsp_objective *o, const rsp_given_inputs *given) {
    const char *problem = NULL;
    if (given->has_terms && !given->logprobs) problem = "the log-probs are NULL";
    if (given->has_terms && o->kl_coef > 0 && !given->ref_logprobs) problem = "kl_coef needs ref_logprobs";
    if (given->has_terms && o->entropy_coef != 0 && !given->entropy)
        problem = "entropy_coef needs the entropy";
    if (o->kind == RSP_OBJECTIVE_LM && (given->advantages || given->term_advantages))
        problem = "the lm objective takes no advantages; choose grpo or gspo";
    if (o->kind == RSP_OBJECTIVE_GRPO && given->has_terms && given->advantages == given->term_advantages)
        problem = "grpo needs either advantages or term_advantages";
    if (o->kind == RSP_OBJECTIVE_GSPO && given->has_samples && (!given->advantages || given->term_advantages))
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

rsp_status rsp_take_loss_inputs(const rsp_terms *terms, const rsp_objective *given, const rsp_loss_inputs *in,
                                rsp_objective *o) {
    if (!terms || !in) return RSP_FAIL(RSP_INVALID, "the %s are NULL", terms ? "inputs" : "terms");
    RSP_TRY(take_objective(given, o));
    RSP_TRY(rsp_take_reduction(terms, o->reduction, &o->step_count));
    return rsp_check_given_inputs(o, &(rsp_given_inputs){.has_terms = terms->summary.count > 0,
                                                         .has_samples = terms->summary.samples > 0,
                                                         .logprobs = in->logprobs,
                                                         .entropy = in->entropy,
                                                         .ref_logprobs = in->ref_logprobs,
                                                         .advantages = in->advantages,
                                                         .term_advantages = in->term_advantages});
}

rsp_status rsp_check_term_range(const rsp_terms *terms, const rsp_objective *o, int64_t start, int64_t end) {
    if (o->kind == RSP_OBJECTIVE_GSPO)
        return RSP_FAIL(RSP_UNSUPPORTED, "a gradient of gspo needs the whole sample; use rsp_loss");
    if (start < 0 || end > terms->summary.count)
        return RSP_FAIL(RSP_INVALID, "this rank has %" PRId64 " terms, not [%" PRId64 ", %" PRId64 ")",
                        terms->summary.count, start, end);
    return RSP_OK;
}

rsp_status rsp_loss_gradients(const rsp_terms *terms, const rsp_objective *objective,
                              const rsp_loss_inputs *inputs, int64_t start, int64_t end, float *d_logprobs,
                              float *d_entropy) {
    rsp_objective o;
    RSP_TRY(rsp_take_loss_inputs(terms, objective, inputs, &o));
    RSP_TRY(rsp_check_term_range(terms, &o, start, end));
    add_terms(terms, &o, inputs, (rsp_range){start, end}, d_logprobs, d_entropy, &(rsp_metrics){0});
    return RSP_OK;
}

static rsp_status take_collective_inputs(const rsp_terms *terms, const rsp_objective *given,
                                         const rsp_loss_inputs *in, rsp_objective *o, rsp_check_item *items) {
    RSP_TRY(rsp_take_loss_inputs(terms, given, in, o));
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
    if (status == RSP_OK)
        add_terms(terms, &o, in, (rsp_range){0, terms->summary.count}, d_logprobs, d_entropy, &sums.named);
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
    sums.named.loss = rsp_total_loss(&o, &sums.named);
    if (metrics) *metrics = sums.named;
done:
    free(log_ratios);
    return status;
}
