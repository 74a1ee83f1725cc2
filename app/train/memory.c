#include "train/memory.h"

#include "io/message.h"
#include "io/system_memory.h"
#include "train/attention_memory.h"

enum { MOST_SUGGESTED_DEGREE = 1 << 16 };

static int64_t key_budget_at(const memory_plan *plan, const learner_settings *s, int64_t degree) {
    int64_t tokens = most_shard_tokens(s->most_row_tokens, (int)degree);
    return plan->given_budget
               ? plan->given_budget
               : default_key_budget(config_shape(s->config), degree, tokens, s->splitting.plan.exact);
}

static void size_up(memory_plan *plan, const learner_settings *s, int64_t degree, bool recompute) {
    bool learns = s->keep != KEEP_NOTHING;
    keeping keep = !learns ? KEEP_NOTHING : recompute ? KEEP_FOR_RECOMPUTING : KEEP_ALL;
    int64_t tokens = most_shard_tokens(s->most_row_tokens, (int)degree), size = sizeof(float);
    rsp_plan_options how = s->splitting.plan;
    how.key_budget = key_budget_at(plan, s, degree);
    plan->parts[MODEL_STATE] = plan->parameter_count * (learns ? 2 : 1) * size;
    plan->parts[OPTIMIZER_STATE] = rsp_divide_up(plan->parameter_count, degree) * (learns ? 2 : 0) * size;
    plan->parts[ACTIVATIONS] = activations_bytes(s->config, tokens, keep) + tokens * SHARD_TOKEN_BYTES;
    plan->parts[ATTENTION_BUFFERS] = most_attention_bytes(config_shape(s->config), degree, tokens, &how);
    plan->parts[LOSS_CHUNK] = rsp_head_bytes(s->config->hidden, s->config->vocabulary, tokens);
    plan->total = 0;
    for (int part = 0; part < MEMORY_PARTS; part++) plan->total += plan->parts[part];
}

static void limit_to(memory_plan *plan, int64_t bytes, const char *limit) {
    if (bytes < plan->allowed) plan->allowed = bytes, plan->limit = limit;
}

void memory_plan_make(const launch *l, int64_t parameter_count, recomputation wanted, int64_t most_bytes,
                      learner_settings *settings, memory_plan *plan) {
    *plan = (memory_plan){.parameter_count = parameter_count,
                          .given_budget = settings->splitting.plan.key_budget,
                          .allowed = INT64_MAX,
                          .limit = "nothing"};

    int64_t ranks_in_process = l->group ? 1 : l->degree, held = system_resident_bytes() / ranks_in_process;

    plan->parts[OVERHEAD] =
        held + ((int64_t)l->threads * RSP_SCRATCH_FLOATS + LEARNER_ROOM_FLOATS) * (int64_t)sizeof(float);

    if (most_bytes > 0) limit_to(plan, most_bytes, "--max-memory");
    limit_to(plan, held + system_free_bytes() / l->ranks_here,
             "the free memory, shared by the ranks on this machine");
    limit_to(plan, held + process_free_bytes(ranks_in_process * l->threads - 1) / ranks_in_process,
             "the process's ulimit");

    size_up(plan, settings, l->degree, false);
    if (wanted == RECOMPUTE_ON || (wanted == RECOMPUTE_AUTO && plan->total > plan->allowed)) {
        settings->keep = KEEP_FOR_RECOMPUTING;
        size_up(plan, settings, l->degree, true);
    }
    settings->attention_bytes = plan->parts[ATTENTION_BUFFERS];
    settings->splitting.plan.key_budget = key_budget_at(plan, settings, l->degree);
}

rsp_status memory_plan_check(const memory_plan *plan, const launch *l, const learner_settings *settings,
                             recomputation wanted) {
    if (plan->total <= plan->allowed) return RSP_OK;
    char needed[BYTES_TEXT], allowed[BYTES_TEXT], then[BYTES_TEXT];
    rsp_set_error("a rank needs %s%s, but has %s (%s)", bytes_as_text((double)plan->total, needed),
                  settings->keep == KEEP_FOR_RECOMPUTING ? " even with recomputation" : "",
                  bytes_as_text((double)plan->allowed, allowed), plan->limit);
    memory_plan other = *plan;
    size_up(&other, settings, l->degree, true);
    if (wanted == RECOMPUTE_OFF && other.total <= plan->allowed)
        return RSP_FAIL(RSP_INVALID, "%s; it fits with --recompute on", rsp_last_error());

    for (int64_t degree = l->degree + 1; degree <= MOST_SUGGESTED_DEGREE; degree += 1 + degree / 32) {
        size_up(&other, settings, degree, wanted != RECOMPUTE_OFF);
        if (other.total <= plan->allowed)
            return RSP_FAIL(RSP_INVALID,
                            "%s; at --cp %" PRId64
                            " a rank needs %s, which fits if each still has %s, or else lower --seq-len",
                            rsp_last_error(), degree, bytes_as_text((double)other.total, then), allowed);
    }
    return RSP_FAIL(RSP_INVALID, "%s; no degree fits, since every rank holds the model's parameters%s (%s)",
                    rsp_last_error(), settings->keep == KEEP_NOTHING ? "" : " and gradients",
                    bytes_as_text((double)plan->parts[MODEL_STATE], then));
}

void memory_plan_print(const memory_plan *plan, const launch *l, const learner_settings *settings) {
    static const char *const NAMES[MEMORY_PARTS] = {
        "parameters and gradients", "optimizer moments", "activations",
        "attention buffers",        "chunk of logits",   "program, data and threads"};
    const double mebibyte = 1 << 20;
    printf("Memory of a rank at --cp %d, %s recomputation, in MiB\n", l->degree,
           settings->keep == KEEP_FOR_RECOMPUTING ? "with" : "without");
    for (int part = 0; part < MEMORY_PARTS; part++)
        printf("  %-28s%12.1f\n", NAMES[part], (double)plan->parts[part] / mebibyte);
    printf("  %-28s%12.1f\n", "total", (double)plan->total / mebibyte);
    printf("  %-28s%12.1f  (%s)\n", "allowed", (double)plan->allowed / mebibyte, plan->limit);
    if (l->ranks_here > 1)
        printf("  %-28s%12.1f\n", "all ranks on this machine",
               (double)(plan->total * l->ranks_here) / mebibyte);
}
