/* The most working memory that a plan can need, known before its mask is. The tests hold every drawn plan to
 * it. */
#include "plan/choice.h"
#include "plan/exact_order.h"

/* The default budget has room for so many tokens from every rank at once, which an all-gather needs. */
enum { FEWEST_CHUNK_TOKENS = 16, FEWEST_EXACT_CHUNK_TOKENS = 32, FLOAT = sizeof(float) };

/* The budget under which a ring fetches so many tokens at a time. */
static int64_t ring_budget(const rsp_shape *shape, int64_t tokens) {
    return rsp_budget_for(&(rsp_ulysses_groups){.degree = 2, .size = 1, .count = 2}, shape, tokens);
}

static int64_t default_budget(const rsp_shape *shape, const rsp_nodes *nodes, int64_t tokens,
                              const rsp_plan_options *options) {
    int64_t fewest = options->exact ? FEWEST_EXACT_CHUNK_TOKENS : FEWEST_CHUNK_TOKENS;
    int64_t budget = ring_budget(shape, rsp_max(tokens, nodes->degree * fewest));
    rsp_ulysses_groups groups =
        rsp_ulysses_groups_of(nodes, &(rsp_plan_options){.strategy = options->strategy, .ulysses_degree = 1});
    if (!groups.relayed) return budget;
    return rsp_max(budget, options->exact ? rsp_least_exact_budget(&groups, shape)
                                          : rsp_budget_for(&groups, shape, fewest));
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

/* Raises `*scratch` and `*keys` to the most that a candidate needs without a budget. */
static rsp_status bound_candidates(const rsp_shape *shape, const rsp_nodes *nodes, int64_t tokens,
                                   const rsp_plan_options *options, int64_t *scratch, int64_t *keys) {
    rsp_candidate_list candidates = {0};
    rsp_status status = rsp_list_candidates(options, nodes, shape->heads, &candidates);
    for (int64_t i = 0; i < candidates.count; i++) {
        rsp_plan_options trial = {.strategy = candidates.items[i].strategy,
                                  .ulysses_degree = candidates.items[i].ulysses_degree};
        rsp_ulysses_groups groups = rsp_ulysses_groups_of(nodes, &trial);
        int64_t last_size = rsp_length(rsp_members(&groups, groups.count - 1));
        *scratch = rsp_max(*scratch, rsp_max(scratch_bytes(shape, groups.size, tokens),
                                             scratch_bytes(shape, last_size, tokens)));
        if (groups.relayed) *keys = rsp_max(*keys, rsp_budget_for(&groups, shape, tokens + RSP_KEY_TILE));
    }
    free(candidates.items);
    return status;
}

rsp_status rsp_workspace_bound(const rsp_shape *shape, int degree, int64_t shard_tokens,
                               rsp_plan_options *options, int64_t *bytes) {
    rsp_plan_options settled;
    RSP_TRY(rsp_check_degree(degree));
    RSP_TRY(rsp_take_plan_inputs(shape, options, degree, &settled));
    if (!options || shard_tokens < 0 || shard_tokens > RSP_MAX_TOKENS / degree + RSP_MAX_DEGREE)
        return RSP_FAIL(RSP_INVALID, "the options are NULL, or %d shards cannot have %" PRId64 " tokens each",
                        degree, shard_tokens);
    int64_t scratch = 0, keys = unlimited_key_bytes(shape, degree, shard_tokens, settled.exact);
    rsp_nodes *nodes;
    RSP_TRY(rsp_nodes_find(&settled, degree, &nodes));
    if (settled.key_budget == 0) settled.key_budget = default_budget(shape, nodes, shard_tokens, &settled);
    rsp_status status = bound_candidates(shape, nodes, shard_tokens, &settled, &scratch, &keys);
    free(nodes);
    RSP_TRY(status);
    *bytes = scratch + rsp_min(settled.key_budget, keys);
    rsp_return_options(options, &settled);
    return RSP_OK;
}
