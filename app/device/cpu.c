/* Implements the CPU's operations that are the same for every instruction set. Most are the library's. */
#include "device/cpu.h"

#include <math.h>

#include "base/memory.h"
#include "device/devices.h"
#include "device/transfers.h"
#include "isa_list.h"

/* Memory */

static rsp_status allocate(device *d, int64_t bytes, void **memory) {
    return (void)d, (*memory = rsp_allocate(bytes, 1)) ? RSP_OK : RSP_NO_MEMORY;
}

static void release(device *d, void *memory) { (void)d, free(memory); }

/* As rows, so that all threads take part. */
static void clear(device *d, void *memory, int64_t bytes) {
    enum { WIDTH = 1 << 15 };
    matrix rows = matrix_of(memory, RSP_F32, bytes / (WIDTH * (int64_t)sizeof(float)), WIDTH);
    d->copy(d, rows, NO_MATRIX);
    memset((char *)memory + matrix_bytes(rows), 0, (size_t)(bytes - matrix_bytes(rows)));
}

static void write_bytes(device *d, void *to, const void *from, int64_t bytes) {
    (void)d;
    if (bytes > 0) memcpy(to, from, (size_t)bytes);
}

static rsp_status read_bytes(device *d, void *to, const void *from, int64_t bytes) {
    return write_bytes(d, to, from, bytes), RSP_OK;
}

static rsp_status finish(device *d) { return (void)d, RSP_OK; }

static rsp_status start_exchange(device *d, const exchange *e) { return transfers_start(d, d->group, e); }
static rsp_status finish_exchange(device *d, const exchange *e) { return transfers_finish(d, d->group, e); }

/* A row */

static rsp_status reserve_attention(device *d, int64_t bytes) {
    return rsp_attention_reserve(cpu_of(d)->attention, bytes);
}

static rsp_status reserve_head(device *d, int64_t hidden, int64_t vocabulary, int64_t targets) {
    return rsp_head_reserve(cpu_of(d)->head, hidden, vocabulary, targets);
}

static rsp_status start_row(device *d, const rsp_plan *const plans[DEVICE_PLANS], const rsp_scores *scores,
                            const rsp_terms *terms) {
    (void)scores;
    memcpy((void *)cpu_of(d)->plans, (const void *)plans, sizeof cpu_of(d)->plans);
    cpu_of(d)->terms = terms;
    return RSP_OK;
}

static void end_row(device *d) { (void)d; }

static rsp_status attend(device *d, int plan, const rsp_scores *scores, const attention_tensors *t,
                         bool backward) {
    const cpu_device *cpu = cpu_of(d);
    if (backward)
        return rsp_attention_backward(cpu->attention, cpu->plans[plan], scores, &t->qkv, &t->outputs,
                                      &t->gradients, NULL);
    return rsp_attention_forward(cpu->attention, cpu->plans[plan], scores, &t->qkv, t->outputs.out,
                                 (float *)t->outputs.lse);
}

static rsp_status head(device *d, const head_work *w, const rsp_fused_loss *loss) {
    rsp_predictions p = RSP_PREDICTIONS_DEFAULTS;
    p.tokens = w->states.rows, p.vocabulary = w->weight.rows, p.hidden = w->weight.width;
    p.states = w->states.data, p.weight = w->weight.data, p.temperature = w->temperature;
    p.count = w->count, p.rows = w->rows, p.targets = w->targets;
    if (!w->d_weight.data) return rsp_logprobs_forward(cpu_of(d)->head, &p, loss->logprobs, loss->entropy);
    return rsp_logprobs_fused(cpu_of(d)->head, &p, loss,
                              &(rsp_head_gradients){w->d_states.data, w->d_weight.data, NULL});
}

/* It can only fail on inputs that rsp_loss then refuses on every rank. */
static void loss_gradients(device *d, const rsp_objective *objective, const rsp_loss_inputs *inputs,
                           rsp_range terms, float *d_logprobs, float *d_entropy) {
    rsp_loss_gradients(cpu_of(d)->terms, objective, inputs, terms.start, terms.end, d_logprobs, d_entropy);
}

/* All ranks of a replica get the same metrics, so only its first rank adds them. */
static rsp_status loss(device *d, const rsp_objective *objective, const rsp_loss_inputs *inputs,
                       float *d_logprobs, float *d_entropy, rsp_metrics *sums) {
    rsp_metrics m;
    RSP_TRY(rsp_loss(d->replica_group, cpu_of(d)->terms, objective, inputs, d_logprobs, d_entropy, &m));
    if (!is_root(d->replica_group)) return RSP_OK;
    sums->loss += m.loss, sums->policy += m.policy, sums->kl += m.kl, sums->entropy += m.entropy;
    sums->clipped += m.clipped, sums->abs_log_ratio += m.abs_log_ratio;
    return RSP_OK;
}

static void fill_missing(device *d, float *values, const float *logprobs, int64_t count) {
    (void)d;
    for (int64_t i = 0; i < count; i++)
        if (isnan(values[i])) values[i] = isfinite(logprobs[i]) ? logprobs[i] : 0;
}

static void rate_terms(device *d, uint64_t *worst, const float *logprobs, const float *d_logprobs,
                       const int64_t *samples, int64_t first_sample, int64_t count) {
    (void)d;
    for (int64_t i = 0; i < count; i++) {
        uint64_t rating = term_rating(logprobs[i], d_logprobs[i], first_sample + samples[i]);
        if (rating > *worst) *worst = rating;
    }
}

/* Kernels */

static void add_row(float *restrict to, const float *restrict from, int64_t width) {
    for (int64_t i = 0; i < width; i++) to[i] += from[i];
}

static void take_rows(device *d, matrix out, matrix addend, matrix table, const int64_t *indices) {
    if (addend.data != out.data) d->copy(d, out, addend);
    for (int64_t i = 0; i < out.rows; i++)
        add_row(matrix_at(out, i, 0), matrix_at(table, indices[i], 0), out.width);
}

static void add_rows(device *d, matrix table, matrix rows, const int64_t *indices, int64_t skipped) {
    (void)d;
    for (int64_t i = 0; i < rows.rows; i++)
        if (indices[i] != skipped)
            add_row(matrix_at(table, indices[i], 0), matrix_at(rows, i, 0), rows.width);
}

enum { TASK_TOKENS = 256 };

typedef struct angles_job {
    matrix angles;
    const rope_frequencies *rope;
    const int64_t *positions;
} angles_job;

static void fill_some_angles(void *context, int64_t task, int thread) {
    (void)thread;
    const angles_job *job = context;
    const rope_frequencies *rope = job->rope;
    for (int64_t token = task * TASK_TOKENS; token < rsp_min((task + 1) * TASK_TOKENS, job->angles.rows);
         token++) {
        float *cosines = matrix_at(job->angles, token, 0), *sines = cosines + rope->count;
        for (int64_t i = 0; i < rope->count; i++) {
            double angle = (double)job->positions[token] * rope->per_position[i];
            cosines[i] = (float)(rope->amplitude * cos(angle));
            sines[i] = (float)(rope->amplitude * sin(angle));
        }
    }
}

static void fill_angles(device *d, matrix angles, const rope_frequencies *rope, const int64_t *positions) {
    rsp_cpu_run(cpu_of(d)->threads, rsp_divide_up(angles.rows, TASK_TOKENS), fill_some_angles,
                &(angles_job){angles, rope, positions});
}

/* Opening */

#define DECLARE(isa, present) cpu_kernels add_cpu_kernels_##isa;
#define ROW(isa, present) {#isa, add_cpu_kernels_##isa},

RSP_EACH_ISA(DECLARE)

static void add_kernels(cpu_device *cpu) {
    static const struct {
        const char *isa;
        cpu_kernels *add;
    } rows[] = {RSP_EACH_ISA(ROW)};
    int row = 0;
    while (strcmp(rows[row].isa, rsp_cpu_isa(cpu->threads)) != 0) row++;
    rows[row].add(&cpu->table);
}

static void close_cpu(device *d) {
    rsp_head_destroy(cpu_of(d)->head);
    rsp_attention_destroy(cpu_of(d)->attention);
    free(d);
}

static const device OPERATIONS = {
    .type = RSP_F32,
    .allocate = allocate,
    .release = release,
    .clear = clear,
    .write = write_bytes,
    .read = read_bytes,
    .finish = finish,
    .close = close_cpu,
    .start_exchange = start_exchange,
    .finish_exchange = finish_exchange,
    .reserve_attention = reserve_attention,
    .reserve_head = reserve_head,
    .start_row = start_row,
    .end_row = end_row,
    .attend = attend,
    .head = head,
    .loss_gradients = loss_gradients,
    .loss = loss,
    .fill_missing = fill_missing,
    .rate_terms = rate_terms,
    .take_rows = take_rows,
    .add_rows = add_rows,
    .fill_angles = fill_angles,
};

rsp_status cpu_open(const device_settings *settings, rsp_group *group, rsp_group *replica_group, device **d) {
    const rsp_attention_options options = {sizeof options, settings->threads, settings->isa};
    cpu_device *cpu;
    rsp_status status = RSP_NEW(cpu, 1);
    *d = (device *)cpu;
    if (!cpu) return rsp_group_agree(group, status);
    cpu->table = OPERATIONS, cpu->table.group = group, cpu->table.replica_group = replica_group;
    RSP_TRY(rsp_group_agree(group, RSP_OK));
    RSP_TRY(rsp_group_agree(group, rsp_attention_create(replica_group, &options, &cpu->attention)));
    cpu->threads = rsp_attention_cpu(cpu->attention);
    add_kernels(cpu);
    const rsp_head_options borrowing = {sizeof borrowing, .cpu = cpu->threads};
    return rsp_group_agree(group, rsp_head_create(&borrowing, &cpu->head));
}
