/* bench_slow_cluster STRATEGY RANKS RANKS_PER_NODE FLOPS BANDWIDTH NODE_BANDWIDTH SLOWDOWN LENGTH...
 *
 * Runs forward and backward on the balanced layout over slowed links, with 8 heads over 2 of size 64 in fp32.
 * STRATEGY is an rsp_strategy's number. Prints the seconds of the second of two runs. */
#include <math.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/memory.h"
#include "slow_links.h"

static const rsp_shape SHAPE = {8, 2, 64, 64, RSP_F32};

typedef struct job {
    rsp_plan_options options;
    rsp_mask *mask;
    rsp_layout *layout;
    slow_network *network;
} job;

/* Takes the next `heads` of each token's numbers. */
static rsp_tensor take(float **next, int64_t tokens, int64_t heads) {
    rsp_tensor tensor = {*next, heads * SHAPE.dim, SHAPE.dim};
    *next += tokens * heads * SHAPE.dim;
    return tensor;
}

static rsp_status time_runs(rsp_group *group, rsp_attention *attention, const rsp_plan *plan, float *next) {
    int64_t tokens = rsp_plan_summarize(plan)->tokens;
    rsp_qkv both[2];
    for (int i = 0; i < 2; i++) {
        both[i].q = take(&next, tokens, SHAPE.heads);
        both[i].k = take(&next, tokens, SHAPE.kv_heads);
        both[i].v = take(&next, tokens, SHAPE.kv_heads);
    }
    rsp_tensor out = take(&next, tokens, SHAPE.heads), d_out = take(&next, tokens, SHAPE.heads);
    double start = 0;
    for (int run = 0; run < 2; run++) {
        RSP_TRY(rsp_group_agree(group, RSP_OK));
        start = rsp_seconds();
        RSP_TRY(rsp_attention_forward(attention, plan, NULL, &both[0], out, next));
        RSP_TRY(rsp_attention_backward(attention, plan, NULL, &both[0],
                                       &(rsp_outputs){out, d_out, next, NULL}, &both[1], NULL));
    }
    RSP_TRY(rsp_group_agree(group, RSP_OK));
    if (rsp_group_rank(group) == 0) printf("%.6f\n", rsp_seconds() - start);
    return RSP_OK;
}

static rsp_status run_rank(rsp_group *threads, void *context) {
    const job *j = context;
    int rank = rsp_group_rank(threads);
    int64_t count =
        rsp_layout_tokens(j->layout, rank) * (4 * (SHAPE.heads + SHAPE.kv_heads) * SHAPE.dim + SHAPE.heads);
    rsp_group *group = NULL;
    rsp_attention *attention = NULL;
    rsp_plan *plan = NULL;
    float *numbers = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(RSP_NEW(numbers, count));
    for (int64_t i = 0; i < count; i++) numbers[i] = sinf((float)(i * i % 1009));
    RSP_TRY_OR_DONE(rsp_plan_create(j->mask, j->layout, rank, &SHAPE, &j->options, &plan));
    RSP_TRY_OR_DONE(slow_network_join(j->network, rank, rsp_group_degree(threads), &group));
    RSP_TRY_OR_DONE(rsp_attention_create(group, NULL, &attention));
    status = time_runs(group, attention, plan, numbers);
done:
    rsp_attention_destroy(attention);
    rsp_group_destroy(group);
    rsp_plan_destroy(plan);
    free(numbers);
    return status;
}

static rsp_status run(char **words, int count, job *j) {
    enum {
        STRATEGY,
        RANKS,
        RANKS_PER_NODE,
        FLOPS,
        BANDWIDTH,
        NODE_BANDWIDTH,
        SLOWDOWN,
        LENGTHS,
        MOST_LENGTHS = 1024
    };
    if (count <= LENGTHS || count > LENGTHS + MOST_LENGTHS)
        return RSP_FAIL(RSP_INVALID, "see slow_cluster.c for the arguments");
    double given[LENGTHS];
    int64_t lengths[MOST_LENGTHS];
    for (int i = 0; i < LENGTHS; i++) given[i] = strtod(words[i], NULL);
    for (int i = LENGTHS; i < count; i++) lengths[i - LENGTHS] = strtoll(words[i], NULL, 10);
    if (given[RANKS] > MOST_SLOW_RANKS) return RSP_FAIL(RSP_INVALID, "at most %d ranks", MOST_SLOW_RANKS);
    j->options.strategy = (rsp_strategy)given[STRATEGY],
    j->options.ranks_per_node = (int64_t)given[RANKS_PER_NODE];
    j->options.flops = given[FLOPS], j->options.bandwidth = given[BANDWIDTH],
    j->options.node_bandwidth = given[NODE_BANDWIDTH];
    RSP_TRY(rsp_mask_from_documents(lengths, count - LENGTHS, NULL, &j->mask));
    RSP_TRY(rsp_layout_create(RSP_LAYOUT_BALANCED, (const rsp_mask *[]){j->mask}, 1, (int)given[RANKS], NULL,
                              &j->options, &j->layout));
    RSP_TRY(slow_network_create(&j->options, given[SLOWDOWN], &j->network));
    rsp_status status = rsp_run_threads((int)given[RANKS], run_rank, j);
    slow_network_destroy(j->network);
    return status;
}

int main(int argc, char **argv) {
    job j = {.options = RSP_PLAN_DEFAULTS};
    rsp_status status = run(argv + 1, argc - 1, &j);
    if (status != RSP_OK) fprintf(stderr, "%s\n", rsp_last_error());
    rsp_layout_destroy(j.layout);
    rsp_mask_destroy(j.mask);
    return status != RSP_OK;
}
