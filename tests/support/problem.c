#include "support/problem.h"

#include <inttypes.h>
#include <stdio.h>

#include "support/numbers.h"

problem problem_of(int degree, const int64_t *lengths, int64_t documents) {
    problem p = {.documents = documents,
                 .mask = RSP_MASK_DEFAULTS,
                 .shape = {1, 1, 1, 1, RSP_F32},
                 .scores = RSP_SCORES_DEFAULTS,
                 .degree = degree,
                 .threads = 1,
                 .layout = RSP_LAYOUT_ZIGZAG,
                 .plan = RSP_PLAN_DEFAULTS,
                 .seed = 1};
    p.plan.strategy = RSP_STRATEGY_RING;
    for (int64_t i = 0; i < documents; i++) p.lengths[i] = lengths[i];
    return p;
}

static double *normal_array(uint64_t *random, int64_t count, rsp_type type) {
    double *values = zeros(count, sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = rounded_to(normal(random), type);
    return values;
}

/* By the seed, the bias is a matrix for each head, one for all heads, or a function of k - q. */
static void fill_bias(problem *p, uint64_t *random) {
    int64_t n = p->tokens, heads = p->shape.heads;
    const struct {
        int64_t count, first, strides[3];
    } forms[] = {
        {heads * n * n, 0, {n * n, n, 1}}, {n * n, 0, {0, 1, n}}, {heads * 2 * n, n, {2 * n, -1, 1}}};
    uint64_t form = p->seed % 3;
    p->bias_count = forms[form].count;
    p->bias = zeros(forms[form].count, sizeof *p->bias);
    for (int64_t i = 0; i < forms[form].count; i++)
        p->bias[i] = one_in(random, 50) ? -INFINITY : (float)(2 * uniform(random) - 1);
    p->scores.bias = p->bias + forms[form].first;
    for (int i = 0; i < 3; i++) p->scores.bias_strides[i] = forms[form].strides[i];
}

void problem_fill(problem *p) {
    uint64_t random = p->seed;
    rsp_shape s = p->shape;
    p->tokens = 0;
    for (int64_t i = 0; i < p->documents; i++) p->tokens += p->lengths[i];
    p->q = normal_array(&random, p->tokens * s.heads * s.dim, s.type);
    p->k = normal_array(&random, p->tokens * s.kv_heads * s.dim, s.type);
    p->v = normal_array(&random, p->tokens * s.kv_heads * s.value_dim, s.type);
    p->d_out = normal_array(&random, p->tokens * s.heads * s.value_dim, s.type);
    p->d_lse = p->has_d_lse ? normal_array(&random, p->tokens * s.heads, RSP_F32) : NULL;
    for (int64_t head = 0; head < s.heads; head++) {
        p->slopes[head] = (float)exp2(-8.0 * (double)(head + 1) / (double)s.heads);
        p->sinks[head] = (float)(2 * normal(&random));
    }
    p->scores.alibi_slopes = p->has_alibi ? p->slopes : NULL;
    p->scores.sinks = p->has_sinks ? p->sinks : NULL;
    p->mask.prefixes = p->has_prefixes ? p->prefixes : NULL;
    p->mask.parents = p->has_parents ? p->parents : NULL;
    if (p->has_bias) fill_bias(p, &random);
}

void problem_free(problem *p) {
    free(p->q), free(p->k), free(p->v), free(p->d_out), free(p->d_lse), free(p->bias);
    p->bias = NULL;
}

void problem_print(const problem *p) {
    fprintf(stderr,
            "seed %" PRIu64 ": %" PRId64 " tokens in %" PRId64 " documents, heads %" PRId64 "/%" PRId64
            " of %" PRId64 "/%" PRId64 ", type %d, degree %d, layout %d, strategy %d (%d), budget %" PRId64
            ", %d threads, %s\n",
            p->seed, p->tokens, p->documents, p->shape.heads, p->shape.kv_heads, p->shape.dim,
            p->shape.value_dim, p->shape.type, p->degree, p->layout, p->plan.strategy, p->plan.ulysses_degree,
            p->plan.key_budget, p->threads, p->isa ? p->isa : "any set");
}

answer answer_for(const problem *p) {
    rsp_shape s = p->shape;
    return (answer){.out = zeros(p->tokens * s.heads * s.value_dim, sizeof(double)),
                    .lse = zeros(p->tokens * s.heads, sizeof(double)),
                    .dq = zeros(p->tokens * s.heads * s.dim, sizeof(double)),
                    .dk = zeros(p->tokens * s.kv_heads * s.dim, sizeof(double)),
                    .dv = zeros(p->tokens * s.kv_heads * s.value_dim, sizeof(double))};
}

void answer_free(answer *a) { free(a->out), free(a->lse), free(a->dq), free(a->dk), free(a->dv); }

static bool arrays_agree(const char *name, const double *got, const double *want, int64_t count,
                         tolerance allowed) {
    double largest = 0;
    for (int64_t i = 0; i < count; i++) largest = isfinite(want[i]) ? fmax(largest, fabs(want[i])) : largest;
    for (int64_t i = 0; i < count; i++) {
        double limit = allowed.absolute + allowed.relative * fabs(want[i]) + allowed.of_largest * largest;
        if (got[i] == want[i] || (isfinite(want[i]) && fabs(got[i] - want[i]) <= limit)) continue;
        fprintf(stderr, "%s[%" PRId64 "] is %.9g, not %.9g within %.3g\n", name, i, got[i], want[i], limit);
        return false;
    }
    return true;
}

/* In 16 bits, backward starts from a rounded output, which moves even a gradient that should be 0. */
tolerance usual_tolerance(rsp_type type) {
    double unit = type == RSP_F32 ? 1e-5 : type == RSP_F16 ? 1.5e-3 : 1.2e-2;
    return (tolerance){.absolute = type == RSP_F32 ? unit : 3 * unit, .of_largest = unit};
}

bool answers_agree(const problem *p, const answer *got, const answer *want, tolerance allowed) {
    rsp_shape s = p->shape;
    /* A sink's gradient is a sum over all queries, whose errors add like a random walk. */
    tolerance for_sinks = usual_tolerance(s.type);
    for_sinks.absolute *= sqrt((double)p->tokens + 1);
    bool agree = arrays_agree("out", got->out, want->out, p->tokens * s.heads * s.value_dim, allowed) &&
                 arrays_agree("lse", got->lse, want->lse, p->tokens * s.heads,
                              (tolerance){5e-6 + p->lse_slack, 2e-6, 0}) &&
                 arrays_agree("dq", got->dq, want->dq, p->tokens * s.heads * s.dim, allowed) &&
                 arrays_agree("dk", got->dk, want->dk, p->tokens * s.kv_heads * s.dim, allowed) &&
                 arrays_agree("dv", got->dv, want->dv, p->tokens * s.kv_heads * s.value_dim, allowed) &&
                 arrays_agree("d_sinks", got->d_sinks, want->d_sinks, s.heads, for_sinks);
    if (!agree) problem_print(p);
    return agree;
}
