/* The kernels that take one token and head at a time: moving arrays, and the two ends of attention. */
#ifndef RSP_KERNEL_SIMD_ROWS_H
#define RSP_KERNEL_SIMD_ROWS_H

#include "kernel/simd/tile.h"

enum { ROW_TASK_ELEMENTS = 1 << 15 };

typedef struct row_job row_job;
struct row_job {
    void (*work)(const row_job *job, int64_t token, int64_t head);
    const rsp_array *to, *from; /* `from` gives the shape */
    const rsp_array *gradient, *statistics, *lse, *d_lse;
    const float *sinks;
    int64_t tasks;
};

static void row_task(void *context, int64_t task, int thread) {
    (void)thread;
    const row_job *job = context;
    int64_t tokens = job->from->tokens, end = rsp_cut(tokens, job->tasks, task + 1);
    for (int64_t token = rsp_cut(tokens, job->tasks, task); token < end; token++)
        for (int64_t head = 0; head < job->from->heads; head++) job->work(job, token, head);
}

static void run_rows(rsp_cpu *cpu, row_job job) {
    job.tasks = rsp_divide_up(job.from->tokens * job.from->heads * job.from->width, ROW_TASK_ELEMENTS);
    rsp_pool_run(cpu->pool, job.tasks, row_task, &job);
}

static void copy_one(const row_job *job, int64_t token, int64_t head) {
    void *to = rsp_array_at(job->to, token, head);
    const void *from = rsp_array_at(job->from, token, head);
    if (job->to->type == job->from->type)
        memcpy(to, from, (size_t)(job->to->width * rsp_type_bytes(job->to->type)));
    else
        rsp_narrow(to, job->to->type, from, job->to->width);
}

static void add_one(const row_job *job, int64_t token, int64_t head) {
    add_row(rsp_array_at(job->to, token, head), rsp_array_at(job->from, token, head), job->to->width, 1);
}

static void clear_one(const row_job *job, int64_t token, int64_t head) {
    memset(rsp_array_at(job->to, token, head), 0, (size_t)(job->to->width * rsp_type_bytes(job->to->type)));
}

static void finish_one(const row_job *job, int64_t token, int64_t head) {
    const float *state = rsp_array_at(job->statistics, token, head);
    double sum = state[1], maximum = sum == 0 ? -INFINITY : state[0] * M_LN2, factor = 1;
    if (job->sinks && job->sinks[head] != -INFINITY) {
        double sink = job->sinks[head], top = fmax(maximum, sink);
        factor = exp(maximum - top);
        sum = sum * factor + exp(sink - top);
        maximum = top;
    }
    *(float *)rsp_array_at(job->lse, token, head) = (float)(maximum + logf((float)sum));
    /* Adding to zeros turns -0 into 0. The sign would otherwise depend on tiles that the query did not see.
     */
    float row[RSP_MAX_HEAD_DIM];
    memset(row, 0, (size_t)job->to->width * sizeof *row);
    add_row(row, rsp_array_at(job->from, token, head), job->to->width, sum == 0 ? 0 : (float)(factor / sum));
    rsp_narrow(rsp_array_at(job->to, token, head), job->to->type, row, job->to->width);
}

static const float *as_floats(const rsp_array *array, int64_t token, int64_t head, float *buffer) {
    if (array->type == RSP_F32) return rsp_array_at(array, token, head);
    rsp_widen(buffer, rsp_array_at(array, token, head), array->type, array->width);
    return buffer;
}

static void prepare_one(const row_job *job, int64_t token, int64_t head) {
    float out[RSP_MAX_HEAD_DIM], d_out[RSP_MAX_HEAD_DIM],
        *statistics = rsp_array_at(job->statistics, token, head);
    statistics[0] = *(const float *)rsp_array_at(job->lse, token, head);
    statistics[1] = vec_dot(as_floats(job->from, token, head, out),
                            as_floats(job->gradient, token, head, d_out), job->from->width);
    if (job->d_lse->data) statistics[1] -= *(const float *)rsp_array_at(job->d_lse, token, head);
}

static void copy_array(rsp_cpu *cpu, const rsp_array *to, const rsp_array *from) {
    run_rows(cpu, (row_job){.work = copy_one, .to = to, .from = from});
}

static void add_array(rsp_cpu *cpu, const rsp_array *to, const rsp_array *from) {
    run_rows(cpu, (row_job){.work = add_one, .to = to, .from = from});
}

static void clear_array(rsp_cpu *cpu, const rsp_array *to) {
    run_rows(cpu, (row_job){.work = clear_one, .to = to, .from = to});
}

static void finish_forward(rsp_cpu *cpu, const rsp_array *sums, const rsp_array *statistics,
                           const float *sinks, const rsp_array *out, const rsp_array *lse) {
    run_rows(cpu, (row_job){.work = finish_one,
                            .to = out,
                            .from = sums,
                            .statistics = statistics,
                            .lse = lse,
                            .sinks = sinks});
}

static void prepare_backward(rsp_cpu *cpu, const rsp_array *out, const rsp_array *d_out, const rsp_array *lse,
                             const rsp_array *d_lse, const rsp_array *statistics) {
    run_rows(cpu, (row_job){.work = prepare_one,
                            .from = out,
                            .gradient = d_out,
                            .statistics = statistics,
                            .lse = lse,
                            .d_lse = d_lse});
}

/* A sink is a key whose value is 0, so its score's gradient is its weight times -delta. */
static void sink_gradient(const rsp_array *statistics, const float *sinks, float *d_sinks) {
    for (int64_t head = 0; head < statistics->heads; head++) {
        double sum = 0;
        for (int64_t token = 0; token < statistics->tokens && sinks[head] != -INFINITY; token++) {
            const float *row = rsp_array_at(statistics, token, head);
            sum -= expf(sinks[head] - row[0]) * row[1];
        }
        d_sinks[head] = (float)sum;
    }
}

#endif
