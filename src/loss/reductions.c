/* Sums over the terms of all ranks. Every count that they divide by is over all ranks too. */
#include <math.h>

#include "base/integer.h"
#include "base/memory.h"
#include "loss/formulas.h"
#include "loss/terms.h"

rsp_status rsp_take_reduction(const rsp_terms *terms, rsp_reduction reduction, int64_t *step_count) {
    if ((unsigned)reduction > RSP_REDUCE_SAMPLE)
        return RSP_FAIL(RSP_INVALID, "%d is not a reduction", (int)reduction);
    int64_t own = reduction == RSP_REDUCE_TOKEN ? terms->summary.targets : terms->summary.samples;
    if (*step_count == 0) *step_count = own;
    if (*step_count >= own) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "step_count is %" PRId64 ", but this sequence alone has %" PRId64 " %s",
                    *step_count, own, reduction == RSP_REDUCE_TOKEN ? "targets" : "samples");
}

static rsp_status check_values(const float *values, int64_t count, const void *result) {
    if (count >= 0 && (values || count == 0) && result) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "the values or the result are NULL, or their count is negative");
}

rsp_status rsp_reduce(rsp_group *group, const rsp_terms *terms, rsp_reduction reduction, int64_t step_count,
                      const float *values, float *weights, double *result) {
    rsp_check_item items[RSP_TERMS_ITEMS + 2];
    double sum = 0;
    rsp_status status = rsp_terms_check_items(group, terms, "rsp_reduce", items);
    if (status == RSP_OK) status = rsp_take_reduction(terms, reduction, &step_count);
    if (status == RSP_OK) status = check_values(values, terms->summary.count, result);
    items[RSP_TERMS_ITEMS] = (rsp_check_item){"the reduction", RSP_ITEM_HASH, .hash = reduction};
    items[RSP_TERMS_ITEMS + 1] = (rsp_check_item){"step_count", RSP_ITEM_INTEGER, .integer = step_count};
    for (int64_t i = 0; status == RSP_OK && i < terms->summary.count; i++) {
        double weight = rsp_term_weight(reduction, step_count,
                                        terms->summary.sample_targets[terms->summary.sample_of[i]]);
        sum += weight * values[i];
        if (weights) weights[i] = (float)weight;
    }
    RSP_TRY(rsp_check_and_sum(group, status, items, RSP_COUNT(items), &sum, 1));
    if (result) *result = sum;
    return RSP_OK;
}

static int64_t scratch_floats(const rsp_terms *terms) { return terms->summary.samples + terms->degree; }

rsp_status rsp_new_sample_buffer(const rsp_terms *terms, float **buffer) {
    return RSP_NEW(*buffer, terms->summary.samples + scratch_floats(terms));
}

/* A sample's terms follow each other, so its part on this rank is summed in double precision. */
rsp_status rsp_sum_samples(rsp_group *group, const rsp_terms *terms, const float *values,
                           const float *offsets, float *buffer) {
    const rsp_terms_summary *s = &terms->summary;
    for (int64_t i = 0; i < s->count;) {
        int64_t sample = s->sample_of[i];
        double sum = 0;
        for (; i < s->count && s->sample_of[i] == sample; i++)
            sum += (double)values[i] - (offsets ? offsets[i] : 0);
        buffer[sample] = (float)sum;
    }
    if (!group) return RSP_OK;
    RSP_TRY(rsp_reduce_scatter(group, buffer, s->samples, buffer + s->samples, scratch_floats(terms)));
    return rsp_all_gather(group, buffer, s->samples, sizeof *buffer);
}

rsp_status rsp_sample_sums(rsp_group *group, const rsp_terms *terms, const float *values, float *sums) {
    rsp_check_item items[RSP_TERMS_ITEMS];
    float *buffer = NULL;
    rsp_status status = rsp_terms_check_items(group, terms, "rsp_sample_sums", items);
    if (status == RSP_OK && terms->summary.samples > 0)
        status = check_values(values, terms->summary.count, sums);
    if (status == RSP_OK) status = rsp_new_sample_buffer(terms, &buffer);
    status = rsp_check_consistency(group, status, items, RSP_COUNT(items));
    if (status == RSP_OK && buffer) status = rsp_sum_samples(group, terms, values, NULL, buffer);
    for (int64_t i = 0; status == RSP_OK && buffer && i < terms->summary.samples; i++) sums[i] = buffer[i];
    free(buffer);
    return status;
}

rsp_status rsp_whiten(rsp_group *group, float *values, int64_t count) {
    enum { COUNT, SUM, SQUARES, MOMENTS };
    double moments[MOMENTS] = {(double)count};
    rsp_status status = check_values(values, count, moments);
    for (int64_t i = 0; status == RSP_OK && i < count; i++) {
        if (!isfinite(values[i]))
            status = RSP_FAIL(RSP_INVALID, "value %" PRId64 " is %g, which cannot be whitened", i, values[i]);
        moments[SUM] += values[i], moments[SQUARES] += (double)values[i] * values[i];
    }
    RSP_TRY(rsp_check_and_sum(group, status, &(rsp_check_item){"rsp_whiten", RSP_ITEM_HASH, .hash = 0}, 1,
                              moments, MOMENTS));
    double mean = moments[SUM] / moments[COUNT];
    double variance = fmax(moments[SQUARES] - mean * moments[SUM], 0) / fmax(moments[COUNT] - 1, 1);
    for (int64_t i = 0; values && i < count; i++)
        values[i] = (float)((values[i] - mean) / sqrt(variance + 1e-8));
    return RSP_OK;
}
