/* The most working memory that a plan can need, known before its mask is. The tests hold every drawn plan to
 * it. */
#include "plan/choice.h"

/* The default budget has room for so many tokens from every rank at once, which an all-gather needs. */
enum { FEWEST_CHUNK_TOKENS = 16, FEWEST_EXACT_CHUNK_TOKENS = 32, FLOAT = sizeof(float) };

/* The budget under which a ring fetches so many tokens at a time. */
static int64_t ring_budget(const rsp_shape *shape, int64_t tokens) {
    return rsp_budget_for(&(rsp_ulysses_groups){.degree = 2, .size = 1, .count = 2}, shape, tokens);
}

/* What a plan's key buffers take without a budget: every other shard, in one half of each pair of buffers.
 * Two chunks together may round a shard up by two tokens. Exact mode also holds its own keys, in order. */
static int64_t unlimited_key_bytes(const rsp_shape *shape, int64_t degree, int64_t tokens, bool exact) {
    int64_t shards = exact ? degree + degree / 4 : degree - 1;
    return (ring_budget(shape, shards * (tokens + 2)) + RSP_ALIGNMENT_SLACK) / 2;
}

/* Everything else, in a Ulysses group of `size` ranks. Backward needs most: q, d_out, dq and two statistics,
 * before and after the all-to-all. 16-bit results are also summed in fp32. */
static int64_t scratch_bytes(const rsp_shape *shape, int64_t size, int64_t tokens) {
    int64_t own = tokens * shape->heads, gathered = size * tokens * rsp_divide_up(shape->heads, size);
    int64_t floats = 2 * own, widths = shape->dim + shape->value_dim;
    if (size > 1) floats += (own + gathered) * (widths + rsp_max(shape->dim, shape->value_dim) + 2);
    if (shape->type != RSP_F32) floats += (gathered + tokens * shape->kv_heads) * widths;
    return floats * FLOAT + size * RSP_ALIGNMENT_SLACK;
}

rsp_status rsp_workspace_bound(const rsp_shape *shape, int degree, int64_t shard_tokens,
                               rsp_plan_options *options, int64_t *bytes) {
    rsp_plan_options settled;
    RSP_TRY(rsp_check_degree(degree));
    RSP_TRY(rsp_take_plan_inputs(shape, options, degree, &settled));
    if (!options || shard_tokens < 0 || shard_tokens > RSP_MAX_TOKENS / degree + RSP_MAX_DEGREE)
        return RSP_FAIL(RSP_INVALID, "the options are NULL, or %d shards cannot have %" PRId64 " tokens each",
                        degree, shard_tokens);
    int64_t fewest = degree * (int64_t)(settled.exact ? FEWEST_EXACT_CHUNK_TOKENS : FEWEST_CHUNK_TOKENS);
    if (settled.key_budget == 0) settled.key_budget = ring_budget(shape, rsp_max(shard_tokens, fewest));

    rsp_candidate_list candidates = {0};
    rsp_status status = rsp_list_candidates(&settled, degree, shape->heads, &candidates);
    int64_t scratch = 0;
    for (int64_t i = 0; i < candidates.count; i++) {
        int size = candidates.items[i].ulysses_degree, last_size = degree % size ? degree % size : size;
        scratch = rsp_max(scratch, rsp_max(scratch_bytes(shape, size, shard_tokens),
                                           scratch_bytes(shape, last_size, shard_tokens)));
    }
    free(candidates.items);
    RSP_TRY(status);
    *bytes = scratch +
             rsp_min(settled.key_budget, unlimited_key_bytes(shape, degree, shard_tokens, settled.exact));
    rsp_return_options(options, &settled);
    return RSP_OK;
}
