#include "support/exact.h"

#include "support/solve.h"
#include "support/unit.h"

/* A drawn problem, several tiles long where the mask can be stretched. */
static problem draw_exact(const case_device *device, uint64_t seed) {
    problem p = problem_draw(seed);
    int64_t tokens = 0;
    for (int64_t i = 0; i < p.documents; i++) tokens += p.lengths[i];
    for (int64_t i = 0; i < p.documents && !p.has_slices && tokens < 150; i++) p.lengths[i] *= 4;
    p.shape.dim = p.shape.dim % 20 + 1, p.shape.value_dim = p.shape.value_dim % 20 + 1;
    if (p.shape.type == RSP_F32) p.shape.type = device->type;
    p.lse_slack = device->lse_slack;
    p.has_parents = false, p.plan.exact = true, p.plan.key_budget = 0;
    return p;
}

/* Takes all that must not matter from another draw. The budget is none, the least, or a little more. */
static void split_otherwise(problem *p, uint64_t seed) {
    problem other = problem_draw(seed);
    p->degree = other.degree, p->threads = other.threads, p->layout = other.layout, p->order = other.order;
    p->plan = other.plan, p->plan.exact = true;
    int64_t key =
        p->shape.kv_heads * (p->shape.dim + p->shape.value_dim) * (p->shape.type == RSP_F32 ? 4 : 2);
    int64_t copies = p->plan.strategy == RSP_STRATEGY_RELAY ? 8 * (int64_t)p->degree : p->degree;
    p->plan.key_budget = seed % 3 ? 512 + key * (96 * (2 * copies + 1) + (seed % 3 == 2 ? 700 : 0)) : 0;
}

bool same_bits(const problem *p, const answer *a, int64_t first, const answer *b, int64_t tokens) {
    int64_t heads = p->shape.heads, row = heads * p->shape.value_dim;
    return memcmp(a->out + first * row, b->out, (size_t)(tokens * row) * sizeof *a->out) == 0 &&
           memcmp(a->lse + first * heads, b->lse, (size_t)(tokens * heads) * sizeof *a->lse) == 0;
}

int count_changed_bits(const case_device *device, uint64_t problems, bool exact) {
    int changed = 0;
    for (uint64_t seed = 0; seed < problems; seed++) {
        problem p = draw_exact(device, seed);
        p.plan.exact = exact;
        problem_fill(&p);
        answer want = reference_answer(&p), first, again;
        assert_ok(device->solve(&p, &first));
        assert_true(answers_agree(&p, &first, &want, usual_tolerance(p.shape.type)));
        for (uint64_t way = 1; way <= 2; way++) {
            split_otherwise(&p, 1000003 * way + seed);
            p.plan.exact = exact;
            assert_ok(verify_problem(&p));
            assert_ok(device->solve(&p, &again));
            if (!same_bits(&p, &first, 0, &again, p.tokens) && changed++ == 0 && exact) problem_print(&p);
            answer_free(&again);
        }
        answer_free(&want), answer_free(&first), problem_free(&p);
    }
    return changed;
}

void check_alone_and_packed(const case_device *device, uint64_t problems) {
    for (uint64_t seed = 0; seed < problems; seed++) {
        problem p = draw_exact(device, seed);
        p.scores.dropout = 0, p.has_bias = false, p.predicate = NULL; /* these read global indices */
        problem_fill(&p);
        answer packed, got;
        assert_ok(device->solve(&p, &packed));
        problem alone = p;
        for (int64_t i = 0, first = 0; i < p.documents && !p.has_slices; first += p.lengths[i++]) {
            rsp_shape s = p.shape;
            alone.documents = 1, alone.tokens = alone.lengths[0] = p.lengths[i];
            alone.mask.prefixes = p.has_prefixes ? &p.prefixes[i] : NULL;
            alone.q = p.q + first * s.heads * s.dim, alone.k = p.k + first * s.kv_heads * s.dim;
            alone.v = p.v + first * s.kv_heads * s.value_dim;
            split_otherwise(&alone, seed + (uint64_t)i);
            assert_ok(device->solve(&alone, &got));
            REQUIRE(same_bits(&p, &packed, first, &got, alone.tokens), "seed %d", (int)seed);
            answer_free(&got);
        }
        answer_free(&packed), problem_free(&p);
    }
}
