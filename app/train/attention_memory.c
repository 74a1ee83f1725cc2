#include "train/attention_memory.h"

#include "base/integer.h"
#include "base/memory.h"

enum {
    FLOAT = sizeof(float),
    FEWEST_ROUND_TOKENS = 16,
    FEWEST_EXACT_ROUND_TOKENS = 32,
    ALIGNMENT = 8 * RSP_CACHE_LINE
};

/* Keys and values, out and in, and the gradients of both. */
static int64_t bytes_per_key(rsp_shape shape) {
    return 4 * shape.kv_heads * (shape.dim + shape.value_dim) * FLOAT;
}

int64_t default_key_budget(rsp_shape shape, int64_t degree, int64_t tokens, bool exact) {
    return 2 * rsp_max(tokens, degree * (exact ? FEWEST_EXACT_ROUND_TOKENS : FEWEST_ROUND_TOKENS)) *
               bytes_per_key(shape) +
           ALIGNMENT;
}

/* Backward needs most: q, d_out, dq and two statistics, both as they travel and pooled. */
static int64_t trade_bytes(rsp_shape shape, int64_t team, int64_t tokens) {
    int64_t own = tokens * shape.heads, pooled = team * tokens * rsp_divide_up(shape.heads, team);
    int64_t traded = team > 1 ? (own + pooled) * (2 * shape.dim + shape.value_dim + 2) : 0;
    return (2 * own + traded) * FLOAT + team * ALIGNMENT;
}

static bool may_have_team(const rsp_plan_options *options, int64_t heads, int64_t degree, int64_t team) {
    int64_t given = options->strategy == RSP_STRATEGY_ALLTOALL ? degree : options->ulysses_degree;
    if (given > 0) return team == given || team == degree % given;
    if (options->strategy == RSP_STRATEGY_RING || options->strategy == RSP_STRATEGY_ALLGATHER)
        return team == 1;
    return team <= heads && (degree % team == 0 || (team == 2 && options->strategy == RSP_STRATEGY_HYBRID));
}

int64_t most_attention_bytes(rsp_shape shape, int64_t degree, int64_t tokens,
                             const rsp_plan_options *options) {
    int64_t most = 0;
    for (int64_t team = 1; team <= degree; team++)
        if (may_have_team(options, shape.heads, degree, team))
            most = rsp_max(most, trade_bytes(shape, team, tokens));
    /* Two rounds together may round a shard up by two tokens. Exact mode also holds its own keys, in order.
     */
    int64_t shards = options->exact ? degree + degree / 4 : degree - 1;
    return most + rsp_min(options->key_budget, shards * (tokens + 2) * bytes_per_key(shape) + ALIGNMENT);
}
