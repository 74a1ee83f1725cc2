/* The terms of a loss on shards. A term is an unmasked token of a response, and belongs to the rank that
 * holds the token that predicts it. A masked token is no term, so nothing reads what stands in its place.
 *
 * An entry is a token of a response, masked or not. An array "by entry" has the responses' arrays one after
 * the other, and is the same on every rank. An array "by term" has this rank's terms, in that order.
 *
 * The calls that take a group are collective, and fail on every rank alike. It is NULL for a rank alone. */
#ifndef RINGSPAN_TERMS_H
#define RINGSPAN_TERMS_H

#include <ringspan/group.h>
#include <ringspan/plan.h>

RSP_BEGIN_DECLARATIONS

typedef struct rsp_terms rsp_terms;

/* One sample's targets: tokens [start, start + length) of the whole sequence. Each is predicted by the token
 * before it, but the first by token `after`: the last of its prompt, which other responses may share. */
typedef struct rsp_response {
    int64_t start, length, after;
} rsp_response;

/* Not collective. `loss_mask` is by entry, and may be NULL. Terms outlive what they were made from. */
RSP_API rsp_status rsp_terms_create(const rsp_layout *layout, int rank, const rsp_response *responses,
                                    int64_t samples, const bool *loss_mask, rsp_terms **terms);
RSP_API void rsp_terms_destroy(rsp_terms *terms);

typedef struct rsp_terms_summary {
    int64_t count; /* of this rank's terms */
    /* By term: the predicting token's row in the shard, the sample, and the entry. */
    const int64_t *row_of, *sample_of, *entry_of;
    int64_t samples, entries, targets; /* in the whole sequence; the targets are all ranks' terms */
    const int64_t *sample_targets;     /* [samples] */
} rsp_terms_summary;

RSP_API const rsp_terms_summary *rsp_terms_summarize(const rsp_terms *terms);

/* From by entry to by term, with `item_bytes` for each. */
RSP_API rsp_status rsp_terms_shard(const rsp_terms *terms, const void *by_entry, int64_t item_bytes,
                                   void *by_term);

/* And back, on every rank. Masked entries get zeros. No loss needs this. */
RSP_API rsp_status rsp_terms_unshard(rsp_group *group, const rsp_terms *terms, const void *by_term,
                                     int64_t item_bytes, void *by_entry);

typedef enum rsp_reduction {
    RSP_REDUCE_TOKEN = 0, /* the mean over the step's targets */
    RSP_REDUCE_SAMPLE,    /* the mean over the step's samples, fully masked ones too, of their own means */
} rsp_reduction;

/* Reduces values by term over all ranks. `weights` (by term, may be NULL) gets the gradient.
 * If an optimizer step has several sequences, `step_count` is all their targets, or all their samples under
 * RSP_REDUCE_SAMPLE, and their results add up. Otherwise it is 0. */
RSP_API rsp_status rsp_reduce(rsp_group *group, const rsp_terms *terms, rsp_reduction reduction,
                              int64_t step_count, const float *values, float *weights, double *result);

/* Every rank gets each sample's sum of values by term. A term's gradient is that of its sample's sum. */
RSP_API rsp_status rsp_sample_sums(rsp_group *group, const rsp_terms *terms, const float *values,
                                   float *sums);

/* values = (values - mean) / sqrt(variance + 1e-8) over all ranks' values, the variance with n - 1. */
RSP_API rsp_status rsp_whiten(rsp_group *group, float *values, int64_t count);

RSP_END_DECLARATIONS
#endif
