/* Makes every rank's plan for `ringspan plan`, on all cores, and hands each to the simulator. */
#include "base/clock.h"
#include "cli/plan.h"
#include "os/message.h"
#include "os/resources.h"

enum { PROGRESS_SECONDS = 2 };

typedef struct planning {
    preview *preview;
    _Atomic int next_rank;
    _Atomic bool is_simulated; /* until a plan is past the simulator's limit */
} planning;

static rsp_status keep_plan(planning *all, int rank, rsp_plan *plan) {
    all->preview->ranks[rank] = *rsp_plan_summarize(plan);
    rsp_status status = rsp_simulator_add(all->preview->simulator, plan);
    rsp_plan_destroy(plan);
    if (status != RSP_UNSUPPORTED) return status;
    all->is_simulated = false;
    if (!all->preview->has_timeline) return RSP_OK;
    return RSP_FAIL(status, "--timeline: %s; use fewer ranks or a larger --key-budget", rsp_last_error());
}

/* Only the simulator needs the steps. */
static rsp_status plan_rank(planning *all, int rank) {
    preview *p = all->preview;
    if (!all->is_simulated)
        return rsp_plan_count(p->mask, p->layout, rank, &p->shape, &p->chosen, &p->ranks[rank]);
    rsp_plan *plan;
    RSP_TRY(rsp_plan_create(p->mask, p->layout, rank, &p->shape, &p->chosen, &plan));
    return keep_plan(all, rank, plan);
}

static rsp_status plan_share(rsp_group *threads, void *context) {
    planning *all = context;
    double told = rsp_seconds();
    for (int rank; (rank = all->next_rank++) < all->preview->degree;) {
        RSP_TRY(plan_rank(all, rank));
        if (rsp_group_rank(threads) > 0 || rsp_seconds() < told + PROGRESS_SECONDS) continue;
        message_print("planned %d of %d ranks", rank + 1, all->preview->degree);
        told = rsp_seconds();
    }
    return RSP_OK;
}

/* A real rank makes one plan. The preview makes every rank's, and each walks the whole mask and layout. */
static rsp_status check_count(int64_t count, const char *what, int degree) {
    int64_t most = RSP_MAX_WORK / degree;
    if (count <= most) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "%" PRId64 " %s are over plan's limit of %" PRId64
                    " on %d ranks; use fewer documents, larger blocks or fewer ranks",
                    count, what, most, degree);
}

static rsp_status check_chunks(const preview *p) {
    int64_t most = (int64_t)RSP_MAX_DEGREE * RSP_MAX_DEGREE / p->degree / p->degree;
    int64_t count;
    RSP_TRY(rsp_count_chunks(p->layout, &p->shape, &p->chosen, &count));
    if (count <= most) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "%s in %" PRId64 " chunks is over plan's limit of %" PRId64
                    " on %d ranks; give a larger --key-budget",
                    STRATEGY_NAMES[p->chosen.strategy], count, most, p->degree);
}

/* Rank 0 is timed doing all that a real rank does. The other ranks reuse its choice of strategy. */
rsp_status preview_make_plans(preview *p, rsp_layout_kind kind) {
    RSP_TRY(check_count(rsp_mask_slices(p->mask, 0, rsp_mask_tokens(p->mask), NULL, 0), "slices", p->degree));
    double start = rsp_seconds();
    RSP_TRY(rsp_layout_create(kind, (const rsp_mask *[]){p->mask}, 1, p->degree, &p->shape, &p->asked,
                              &p->layout));
    int64_t runs = 0;
    for (int64_t rank = 0, own; rank < p->degree; rank++, runs += own)
        rsp_layout_runs(p->layout, (int)rank, &own);
    RSP_TRY(check_count(runs, "runs", p->degree));
    p->chosen = p->asked;
    RSP_TRY(rsp_predict(p->mask, p->layout, &p->shape, &p->chosen, &p->predicted_seconds));
    RSP_TRY(check_chunks(p));
    RSP_TRY(RSP_NEW(p->ranks, p->degree));
    RSP_TRY(rsp_simulator_create(p->degree, &p->chosen, &p->simulator));
    rsp_plan *first;
    RSP_TRY(rsp_plan_create(p->mask, p->layout, 0, &p->shape, &p->chosen, &first));
    p->planning_seconds = rsp_seconds() - start;

    planning all = {p, 1, true};
    RSP_TRY(keep_plan(&all, 0, first));
    RSP_TRY(rsp_run_threads((int)rsp_min(system_available_cores(), p->degree), plan_share, &all));
    if (!all.is_simulated) rsp_simulator_destroy(p->simulator), p->simulator = NULL;
    return RSP_OK;
}
