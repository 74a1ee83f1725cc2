/* Estimates a rank's memory, turns recomputation on if needed, and refuses a run that cannot fit. */
#include "engine/memory.h"

#include "os/message.h"
#include "os/resources.h"

/* Makes a runner's settings for a context-parallel degree, with attention's buffers sized. */
static runner_settings runner_at(const memory_plan *plan, runner_settings r, int64_t cp) {
    rsp_shape shape = config_shape(&plan->engine->source->config);
    int64_t tokens = most_shard_tokens(r.most_row_tokens, (int)cp);
    r.splitting.plan.key_budget = plan->given_budget;
    if (cp != plan->launched_cp) r.splitting.plan.nodes = NULL;
    /* The run's options may be invalid at a degree that is only being tried, which then counts as not
     * fitting. */
    if (rsp_workspace_bound(&shape, (int)cp, tokens, &r.splitting.plan, &r.attention_bytes) != RSP_OK)
        r.attention_bytes = INT64_MAX / 4;
    return r;
}

static int64_t row_bytes(const model_config *config, const runner_settings *r, int64_t cp) {
    int64_t tokens = most_shard_tokens(r->most_row_tokens, (int)cp);
    return activations_bytes(config, tokens, r->keep) + tokens * SHARD_TOKEN_BYTES +
           r->most_row_tokens * ROW_TOKEN_BYTES;
}

static int64_t head_bytes(const model_config *config, const runner_settings *r, int64_t cp) {
    return rsp_head_bytes(config->hidden, config->vocabulary, most_shard_tokens(r->most_row_tokens, (int)cp));
}

static void estimate(memory_plan *plan, int64_t cp, bool recompute) {
    const engine_settings *s = plan->engine;
    runner_settings rows = runner_at(plan, s->rows, cp);
    bool trains = rows.keep != KEEP_NOTHING;
    if (trains) rows.keep = recompute ? KEEP_FOR_RECOMPUTING : KEEP_ALL;
    int64_t ranks = cp * s->replicas,
            slice_bytes = rsp_divide_up(s->source->parameters.count, ranks) * (int64_t)sizeof(float);
    plan->parts[MODEL_STATE] = (trains ? 2 : 1) * slice_bytes;
    plan->parts[OPTIMIZER_STATE] = (trains ? 2 : 0) * slice_bytes;
    plan->parts[GATHERED_UNITS] = sharded_model_buffer_bytes(&s->source->parameters, ranks, trains);
    plan->parts[ACTIVATIONS] = row_bytes(&s->source->config, &rows, cp);
    plan->parts[ATTENTION_BUFFERS] = rows.attention_bytes;
    plan->parts[LOSS_CHUNK] = head_bytes(&s->source->config, &rows, cp);
    if (plan->evaluation) {
        runner_settings other = runner_at(plan, *plan->evaluation, cp);
        plan->parts[EVALUATION] = row_bytes(&s->source->config, &other, cp) +
                                  head_bytes(&s->source->config, &other, cp) +
                                  rsp_max(other.attention_bytes - rows.attention_bytes, 0);
    }
    plan->total = 0;
    for (int part = 0; part < MEMORY_PARTS; part++) plan->total += plan->parts[part];
}

static void limit_to(memory_plan *plan, int64_t bytes, const char *limit) {
    if (bytes < plan->allowed) plan->allowed = bytes, plan->limit = limit;
}

void memory_plan_make(memory_plan *plan, const launch *l) {
    runner_settings *rows = &plan->engine->rows;
    plan->given_budget = rows->splitting.plan.key_budget;
    plan->launched_cp = l->cp;
    plan->allowed = INT64_MAX, plan->limit = "nothing";

    int64_t ranks_in_process = l->group ? 1 : launch_ranks(l),
            held = system_resident_bytes() / ranks_in_process;
    plan->parts[OVERHEAD] =
        held + plan->order_bytes + rsp_cpu_bytes(l->threads) + ROOT_CHUNK_FLOATS * (int64_t)sizeof(float);

    if (plan->most_bytes > 0) limit_to(plan, plan->most_bytes, "--max-memory");
    limit_to(plan, held + system_free_bytes() / l->ranks_here,
             "the free memory, shared by the ranks on this machine");
    limit_to(plan, held + process_free_bytes(ranks_in_process * l->threads - 1) / ranks_in_process,
             "the process's ulimit");

    estimate(plan, l->cp, false);
    if (plan->wanted == RECOMPUTE_ON || (plan->wanted == RECOMPUTE_AUTO && plan->total > plan->allowed)) {
        rows->keep = KEEP_FOR_RECOMPUTING;
        estimate(plan, l->cp, true);
    }
    *rows = runner_at(plan, *rows, l->cp);
    if (plan->evaluation) *plan->evaluation = runner_at(plan, *plan->evaluation, l->cp);
}

rsp_status memory_plan_check(const memory_plan *plan, const launch *l) {
    if (plan->total <= plan->allowed) return RSP_OK;
    const char *length = plan->parts[EVALUATION] > plan->parts[ACTIVATIONS] ? "--eval-seq-len" : "--seq-len";
    const char *reason =
        FORMAT(RSP_ERROR_BYTES, "a rank needs %s%s, but has %s (%s)", SHOW_BYTES(plan->total),
               plan->engine->rows.keep == KEEP_FOR_RECOMPUTING ? " even with recomputation" : "",
               SHOW_BYTES(plan->allowed), plan->limit);
    memory_plan other = *plan;
    estimate(&other, l->cp, true);
    if (plan->wanted == RECOMPUTE_OFF && other.total <= plan->allowed)
        return RSP_FAIL(RSP_INVALID, "%s; it fits with --recompute on", reason);

    for (int64_t cp = l->cp + 1; cp <= RSP_MAX_DEGREE; cp += 1 + cp / 32) {
        estimate(&other, cp, plan->wanted != RECOMPUTE_OFF);
        if (other.total <= plan->allowed)
            return RSP_FAIL(RSP_INVALID,
                            "%s; at --cp %" PRId64
                            " a rank needs %s, which fits if each still has %s, or else lower %s",
                            reason, cp, SHOW_BYTES(other.total), SHOW_BYTES(plan->allowed), length);
    }
    return RSP_FAIL(RSP_INVALID,
                    "%s; no degree fits, since a rank holds the embedding and three layers at once (%s)",
                    reason, SHOW_BYTES(other.parts[GATHERED_UNITS]));
}

void memory_plan_print(const memory_plan *plan, const launch *l) {
    static const char *const NAMES[MEMORY_PARTS] = {
        "parameters and gradients", "optimizer moments", "gathered layers", "activations",
        "attention buffers",        "chunk of logits",   "evaluation",      "program, data and threads"};
    const double mebibyte = 1 << 20;
    printf("Memory of a rank at --cp %d", l->cp);
    if (l->dp > 1) printf(" --dp %d", l->dp);
    printf(", %s recomputation, in MiB\n",
           plan->engine->rows.keep == KEEP_FOR_RECOMPUTING ? "with" : "without");
    for (int part = 0; part < MEMORY_PARTS; part++)
        if (part != EVALUATION || plan->evaluation)
            printf("  %-28s%12.1f\n", NAMES[part], (double)plan->parts[part] / mebibyte);
    printf("  %-28s%12.1f\n", "total", (double)plan->total / mebibyte);
    printf("  %-28s%12.1f  (%s)\n", "allowed", (double)plan->allowed / mebibyte, plan->limit);
    if (l->ranks_here > 1)
        printf("  %-28s%12.1f\n", "all ranks on this machine",
               (double)(plan->total * l->ranks_here) / mebibyte);
}
