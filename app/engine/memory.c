/* Estimates a rank's memory, chooses what it does to fit, and refuses a run that cannot. */
#include "engine/memory.h"

#include "device/sizes.h"
#include "os/message.h"
#include "os/resources.h"

static bool on_gpu(const memory_plan *plan) { return plan->engine->device.kind == DEVICE_CUDA; }
static bool fits_device(const memory_plan *plan) { return plan->total <= plan->allowed.bytes; }
static bool fits(const memory_plan *plan) {
    return plan->failure == RSP_OK && fits_device(plan) && plan->on_host <= plan->allowed_on_host.bytes;
}

/* Makes a runner's settings for a context-parallel degree, with attention's buffers sized. */
static runner_settings runner_at(memory_plan *plan, runner_settings r, int64_t cp) {
    rsp_shape shape = config_shape(&plan->engine->source->config, r.splitting.type);
    int64_t tokens = most_shard_tokens(r.most_row_tokens, (int)cp);
    r.activations =
        (activation_plan){r.activations.keep == KEEP_NOTHING ? KEEP_NOTHING : KEEP_ALL, shape.type,
                          .tile_tokens = on_gpu(plan) ? GPU_TILE_TOKENS : CPU_TILE_TOKENS};
    r.splitting.plan.key_budget = plan->given_budget;
    if (cp != plan->launched_cp) r.splitting.plan.nodes = NULL;
    rsp_status status = rsp_workspace_bound(&shape, (int)cp, tokens, &r.splitting.plan, &r.attention_bytes);
    if (status != RSP_OK) plan->failure = status;
    return r;
}

typedef struct runner_bytes {
    int64_t activations, head, on_host;
} runner_bytes;

static runner_bytes bytes_of(const memory_plan *plan, const runner_settings *r, int64_t cp) {
    const model_config *c = &plan->engine->source->config;
    int64_t tokens = most_shard_tokens(r->most_row_tokens, (int)cp);
    int64_t on_device =
        activations_bytes(c, tokens, r->activations) + tokens * ROW_LOSS_FLOATS * (int64_t)sizeof(float);
    int64_t on_host = activations_host_bytes(c, tokens, r->activations) + tokens * SHARD_TOKEN_BYTES +
                      r->most_row_tokens * ROW_TOKEN_BYTES;
    int64_t head = device_head_bytes(plan->engine->device.kind, c->hidden, c->vocabulary, tokens);
    return on_gpu(plan) ? (runner_bytes){on_device, head, on_host}
                        : (runner_bytes){on_device + on_host, head, 0};
}

/* Evaluation has its own activations, and shares the rest. */
static void estimate(memory_plan *plan, const runner_settings *rows, int64_t cp) {
    const engine_settings *s = plan->engine;
    bool trains = rows->activations.keep != KEEP_NOTHING;
    int64_t ranks = cp * s->replicas, slice = rsp_divide_up(s->source->parameters.count, ranks);
    int64_t slice_bytes = slice * (int64_t)sizeof(float);
    runner_bytes own = bytes_of(plan, rows, cp);
    plan->parts[MODEL_STATE] =
        (trains ? 2 : 1) * slice_bytes + on_gpu(plan) * slice * rsp_type_bytes(RSP_BF16);
    plan->parts[OPTIMIZER_STATE] = (trains ? 2 : 0) * slice_bytes;
    plan->parts[GATHERED_UNITS] =
        sharded_model_buffer_bytes(&s->source->parameters, &s->device, ranks, trains);
    plan->parts[ACTIVATIONS] = own.activations;
    plan->parts[ATTENTION_BUFFERS] = rows->attention_bytes;
    plan->parts[LOSS_CHUNK] = own.head;
    plan->parts[OVERHEAD] = on_gpu(plan) ? gpu_overhead_bytes(&s->device.gpus, ranks) : plan->program_bytes;
    plan->on_host = on_gpu(plan) ? own.on_host + plan->program_bytes + GPU_STAGING_BYTES : 0;
    if (plan->evaluation) {
        runner_settings other = runner_at(plan, *plan->evaluation, cp);
        runner_bytes more = bytes_of(plan, &other, cp);
        plan->parts[EVALUATION] = more.activations + rsp_max(more.head - own.head, 0) +
                                  rsp_max(other.attention_bytes - rows->attention_bytes, 0);
        plan->on_host += more.on_host;
    }
    plan->total = 0;
    for (int part = 0; part < MEMORY_PARTS; part++) plan->total += plan->parts[part];
}

/* Takes each way of saving memory only as far as it must: recomputation, then offloading, then smaller tiles.
 */
static runner_settings choose(memory_plan *plan, int64_t cp) {
    runner_settings rows = runner_at(plan, plan->engine->rows, cp);
    activation_plan *a = &rows.activations;
    estimate(plan, &rows, cp);
    if (a->keep == KEEP_ALL && plan->recompute != NEVER &&
        (plan->recompute == ALWAYS || plan->offload == ALWAYS || !fits_device(plan)))
        a->keep = KEEP_FOR_RECOMPUTING, estimate(plan, &rows, cp);
    if (!on_gpu(plan)) return rows;
    if (a->keep == KEEP_FOR_RECOMPUTING && plan->offload != NEVER) {
        int64_t most = plan->engine->source->config.layers - 1;
        for (int64_t least = plan->offload == ALWAYS ? most : 0; least < most;) {
            a->offloaded_layers = (least + most) / 2, estimate(plan, &rows, cp);
            if (fits_device(plan))
                most = a->offloaded_layers;
            else
                least = a->offloaded_layers + 1;
        }
        a->offloaded_layers = most, estimate(plan, &rows, cp);
    }
    while (!fits_device(plan) && a->tile_tokens > LEAST_GPU_TILE_TOKENS)
        a->tile_tokens /= 2, estimate(plan, &rows, cp);
    return rows;
}

static void limit_to(memory_limit *limit, int64_t bytes, const char *cause) {
    if (bytes < limit->bytes) *limit = (memory_limit){bytes, cause};
}

static void find_limits(memory_plan *plan, const launch *l) {
    const gpu_placement *gpus = &plan->engine->device.gpus;
    int64_t ranks_in_process = l->group ? 1 : launch_ranks(l),
            held = system_resident_bytes() / ranks_in_process;
    plan->program_bytes =
        held + plan->order_bytes + rsp_cpu_bytes(l->threads) + HOST_CHUNK_FLOATS * (int64_t)sizeof(float);
    plan->allowed = plan->allowed_on_host = (memory_limit){INT64_MAX, "nothing"};
    if (plan->most_bytes > 0) limit_to(&plan->allowed, plan->most_bytes, "--max-memory");
    if (on_gpu(plan)) limit_to(&plan->allowed, gpus->free_bytes / gpus->ranks_each, gpus->name);
    if (on_gpu(plan) && !gpus->is_here) return;
    memory_limit *host = on_gpu(plan) ? &plan->allowed_on_host : &plan->allowed;
    limit_to(host, held + system_free_bytes() / l->ranks_here,
             "the free memory, shared by the ranks on this machine");
    limit_to(host, held + process_free_bytes(ranks_in_process * l->threads - 1) / ranks_in_process,
             "the process's ulimit");
}

rsp_status memory_plan_make(memory_plan *plan, const launch *l) {
    plan->given_budget = plan->engine->rows.splitting.plan.key_budget;
    plan->launched_cp = l->cp;
    find_limits(plan, l);
    plan->engine->rows = choose(plan, l->cp);
    if (!plan->evaluation) return plan->failure;
    *plan->evaluation = runner_at(plan, *plan->evaluation, l->cp);
    /* The two share attention's buffers. To enlarge those later would take the old and the new at once. */
    plan->engine->rows.attention_bytes =
        rsp_max(plan->engine->rows.attention_bytes, plan->evaluation->attention_bytes);
    return plan->failure;
}

static bool fits_with(memory_plan plan, wish recompute, wish offload) {
    plan.recompute = recompute, plan.offload = offload;
    return choose(&plan, plan.launched_cp), fits(&plan);
}

rsp_status memory_plan_check(const memory_plan *plan, const launch *l) {
    if (fits(plan)) return RSP_OK;
    const activation_plan *a = &plan->engine->rows.activations;
    const char *length = plan->parts[EVALUATION] > plan->parts[ACTIVATIONS] ? "--eval-seq-len" : "--seq-len";
    const char *even = a->offloaded_layers > 0           ? " even with recomputation and offloading"
                       : a->keep == KEEP_FOR_RECOMPUTING ? " even with recomputation"
                                                         : "";
    memory_limit limit = fits_device(plan) ? plan->allowed_on_host : plan->allowed;
    const char *reason =
        FORMAT(RSP_ERROR_BYTES, "a rank needs %s%s, but has %s (%s)",
               SHOW_BYTES(fits_device(plan) ? plan->on_host : plan->total),
               fits_device(plan) ? " on its host" : even, SHOW_BYTES(limit.bytes), limit.cause);
    if (plan->recompute == NEVER && fits_with(*plan, ALWAYS, plan->offload))
        return RSP_FAIL(RSP_INVALID, "%s; it fits with --recompute on", reason);
    if (plan->offload != IF_NEEDED && fits_with(*plan, plan->recompute, IF_NEEDED))
        return RSP_FAIL(RSP_INVALID, "%s; it fits with --offload auto", reason);

    memory_plan other = *plan;
    for (int64_t cp = l->cp + 1; cp <= RSP_MAX_DEGREE; cp += 1 + cp / 32) {
        other.failure = RSP_OK; /* the run's options may be invalid at another degree */
        choose(&other, cp);
        if (fits(&other))
            return RSP_FAIL(RSP_INVALID,
                            "%s; at --cp %" PRId64
                            " a rank needs %s, which fits if each still has %s, or else lower %s",
                            reason, cp, SHOW_BYTES(other.total), SHOW_BYTES(plan->allowed.bytes), length);
    }
    return RSP_FAIL(RSP_INVALID,
                    "%s; no degree fits, since a rank holds the embedding and three layers at once (%s)",
                    reason, SHOW_BYTES(other.parts[GATHERED_UNITS]));
}

static void print_line(const char *name, int64_t bytes, const char *remark) {
    printf("  %-28s%12.1f", name, (double)bytes / (1 << 20));
    printf(remark ? "  (%s)\n" : "\n", remark);
}

static int64_t ranks_on_a_host(const memory_plan *plan, const launch *l) {
    if (!on_gpu(plan) || plan->engine->device.gpus.is_here) return l->ranks_here;
    return rsp_min(launch_ranks(l), plan->engine->rows.splitting.plan.ranks_per_node);
}

void memory_plan_print(const memory_plan *plan, const launch *l) {
    static const char *const NAMES[MEMORY_PARTS] = {
        "parameters and gradients", "optimizer moments", "gathered layers", "activations",
        "attention buffers",        "chunk of logits",   "evaluation"};
    const activation_plan *a = &plan->engine->rows.activations;
    printf("Memory of a rank%s at --cp %d", on_gpu(plan) ? "'s GPU" : "", l->cp);
    if (l->dp > 1) printf(" --dp %d", l->dp);
    printf(", %s recomputation, in MiB\n", a->keep == KEEP_FOR_RECOMPUTING ? "with" : "without");
    for (int part = 0; part < OVERHEAD; part++)
        if (part != EVALUATION || plan->evaluation) print_line(NAMES[part], plan->parts[part], NULL);
    print_line(on_gpu(plan) ? "cuBLAS, NCCL and plans" : "program, data and threads", plan->parts[OVERHEAD],
               NULL);
    print_line("total", plan->total, NULL);
    print_line("allowed", plan->allowed.bytes, plan->allowed.cause);
    if (on_gpu(plan))
        print_line("on its host", plan->on_host,
                   FORMAT(128, "%" PRId64 " layer%s offloaded; the MLP takes %" PRId64 " tokens at a time",
                          a->offloaded_layers, plural(a->offloaded_layers), a->tile_tokens));
    int64_t ranks = ranks_on_a_host(plan, l), each = on_gpu(plan) ? plan->on_host : plan->total;
    if (ranks > 1) print_line("all ranks on this machine", ranks * each, on_gpu(plan) ? "on the host" : NULL);
}
