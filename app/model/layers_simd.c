/* Each kernel is a function on one row, or one stretch of a flat array, and a line that runs it on all. */
#include "model/layers.h"

#include "kernel/vector/vector.h"

enum {
    TASK_FLOATS = 1 << 15,
    MOST_PARTIAL_SUMS = 64,
    RUN = 256 /* terms summed before they join a larger sum */
};

typedef struct job job;
struct job {
    void (*work)(const job *j, int64_t index);
    int64_t count, tasks;
    table a, b, c;
    const float *vector;
    float number;
    int64_t heads;
    const adamw_step *step;
    double *sums;
};

static void run_task(void *context, int64_t task, int thread) {
    (void)thread;
    const job *j = context;
    for (int64_t i = rsp_cut(j->count, j->tasks, task), end = rsp_cut(j->count, j->tasks, task + 1); i < end;
         i++)
        j->work(j, i);
}

static void run(rsp_pool *pool, int64_t count, int64_t floats_each, job j) {
    j.count = count;
    j.tasks = rsp_min(count, rsp_divide_up(count * floats_each, TASK_FLOATS));
    rsp_pool_run(pool, j.tasks, run_task, &j);
}

static float *row_of(table t, int64_t row) { return t.data + row * t.width; }

static float inverse_rms(const float *x, int64_t width, float epsilon) {
    return 1 / sqrtf(vec_dot(x, x, width) / (float)width + epsilon);
}

static void norm_row(const job *j, int64_t row) {
    float *out = row_of(j->a, row);
    const float *x = row_of(j->b, row);
    int64_t n = j->a.width;
    vec scale = vec_splat(inverse_rms(x, n, j->number));
    for (int64_t i = 0; i < n; i += LANES)
        vec_put(out + i, n - i,
                vec_mul(vec_mul(vec_get(x + i, n - i), scale), vec_get(j->vector + i, n - i)));
}

static void norm_forward(rsp_pool *pool, table out, table x, const float *weight, float epsilon) {
    run(pool, x.rows, x.width, (job){norm_row, .a = out, .b = x, .vector = weight, .number = epsilon});
}

/* With u = x / rms and g = d_out weight:  d_x = (g - u mean(g u)) / rms. */
static void norm_row_backward(const job *j, int64_t row) {
    float *d_x = row_of(j->a, row), *d_out = row_of(j->b, row);
    const float *x = row_of(j->c, row), *weight = j->vector;
    int64_t n = j->a.width;
    float inverse = inverse_rms(x, n, j->number);
    vec scale = vec_splat(inverse), sum = vec_splat(0);
    for (int64_t i = 0; i < n; i += LANES)
        sum = vec_fma(vec_mul(vec_get(d_out + i, n - i), vec_get(weight + i, n - i)), vec_get(x + i, n - i),
                      sum);
    vec minus_mean = vec_splat(-vec_total(sum) * inverse / (float)n);
    for (int64_t i = 0; i < n; i += LANES) {
        vec u = vec_mul(vec_get(x + i, n - i), scale), d = vec_get(d_out + i, n - i);
        vec_put(d_x + i, n - i,
                vec_fma(vec_fma(u, minus_mean, vec_mul(d, vec_get(weight + i, n - i))), scale,
                        vec_get(d_x + i, n - i)));
        vec_put(d_out + i, n - i, vec_mul(d, u));
    }
}

static void norm_backward(rsp_pool *pool, table d_x, table d_out, table x, const float *weight,
                          float epsilon) {
    run(pool, x.rows, x.width,
        (job){norm_row_backward, .a = d_x, .b = d_out, .c = x, .vector = weight, .number = epsilon});
}

static void swiglu_row(const job *j, int64_t row) {
    int64_t n = j->a.width;
    float *out = row_of(j->a, row);
    const float *gates = row_of(j->b, row), *ups = gates + n;
    for (int64_t i = 0; i < n; i += LANES) {
        vec gate = vec_get(gates + i, n - i);
        vec_put(out + i, n - i, vec_mul(vec_mul(gate, vec_sigmoid(gate)), vec_get(ups + i, n - i)));
    }
}

static void swiglu_forward(rsp_pool *pool, table out, table gate_up) {
    run(pool, out.rows, gate_up.width, (job){swiglu_row, .a = out, .b = gate_up});
}

/* silu' = sigmoid + silu (1 - sigmoid) */
static void swiglu_row_backward(const job *j, int64_t row) {
    int64_t n = j->a.width;
    float *d_out = row_of(j->a, row), *gates = row_of(j->b, row), *ups = gates + n;
    for (int64_t i = 0; i < n; i += LANES) {
        vec gate = vec_get(gates + i, n - i), up = vec_get(ups + i, n - i), d = vec_get(d_out + i, n - i);
        vec sigmoid = vec_sigmoid(gate), silu = vec_mul(gate, sigmoid);
        vec_put(gates + i, n - i,
                vec_mul(vec_mul(d, up), vec_fma(silu, vec_sub(vec_splat(1), sigmoid), sigmoid)));
        vec_put(ups + i, n - i, vec_mul(d, silu));
        vec_put(d_out + i, n - i, vec_mul(silu, up));
    }
}

static void swiglu_backward(rsp_pool *pool, table d_out, table gate_up) {
    run(pool, d_out.rows, gate_up.width, (job){swiglu_row_backward, .a = d_out, .b = gate_up});
}

/* As in transformers, element i of a head pairs with element i of its second half. */
static void rotate_row(const job *j, int64_t row) {
    int64_t n = j->b.width / 2;
    const float *cosines = row_of(j->b, row), *sines = cosines + n;
    for (int64_t head = 0; head < j->heads; head++) {
        float *xs = row_of(j->a, row) + head * 2 * n, *ys = xs + n;
        for (int64_t i = 0; i < n; i += LANES) {
            vec cosine = vec_get(cosines + i, n - i),
                sine = vec_mul(vec_get(sines + i, n - i), vec_splat(j->number));
            vec x = vec_get(xs + i, n - i), y = vec_get(ys + i, n - i);
            vec_put(xs + i, n - i, vec_sub(vec_mul(x, cosine), vec_mul(y, sine)));
            vec_put(ys + i, n - i, vec_fma(x, sine, vec_mul(y, cosine)));
        }
    }
}

static void rotate(rsp_pool *pool, table qkv, int64_t heads, table angles, float direction) {
    run(pool, qkv.rows, qkv.width,
        (job){rotate_row, .a = qkv, .b = angles, .heads = heads, .number = direction});
}

static void start_row(const job *j, int64_t row) {
    int64_t n = j->a.width;
    for (int64_t i = 0; i < n; i += LANES) {
        vec x = j->b.data ? vec_get(row_of(j->b, row) + i, n - i) : vec_splat(0);
        vec_put(row_of(j->a, row) + i, n - i, j->vector ? vec_add(x, vec_get(j->vector + i, n - i)) : x);
    }
}

static void start_rows(rsp_pool *pool, table out, const float *x, const float *bias) {
    run(pool, out.rows, out.width,
        (job){start_row, .a = out, .b = {(float *)x, out.rows, out.width}, .vector = bias});
}

enum { STRIP_VECTORS = 8, STRIP = STRIP_VECTORS * LANES };

static void sum_strip(const job *j, int64_t strip) {
    table terms = j->b;
    int64_t first = strip * STRIP, n = rsp_min(terms.width - first, STRIP);
    for (int64_t start = 0; start < terms.rows; start += RUN) {
        vec sums[STRIP_VECTORS];
        for (int i = 0; i < STRIP_VECTORS; i++) sums[i] = vec_splat(0);
        for (int64_t row = start; row < rsp_min(start + RUN, terms.rows); row++)
            for (int64_t i = 0; i < n; i += LANES)
                sums[i / LANES] = vec_add(sums[i / LANES], vec_get(row_of(terms, row) + first + i, n - i));
        for (int64_t i = 0; i < n; i += LANES)
            vec_put(j->a.data + first + i, n - i,
                    vec_add(vec_get(j->a.data + first + i, n - i), sums[i / LANES]));
    }
}

static void add_column_sums(rsp_pool *pool, float *sums, table terms) {
    run(pool, rsp_divide_up(terms.width, STRIP), terms.rows * STRIP,
        (job){sum_strip, .a = {.data = sums}, .b = terms});
}

static void square_part(const job *j, int64_t part) {
    int64_t end = rsp_cut(j->a.width, j->count, part + 1);
    double sum = 0;
    for (int64_t i = rsp_cut(j->a.width, j->count, part); i < end; i += (int64_t)RUN * LANES)
        sum += vec_dot(j->vector + i, j->vector + i, rsp_min(end - i, (int64_t)RUN * LANES));
    j->sums[part] = sum;
}

static double sum_of_squares(rsp_pool *pool, const float *values, int64_t count) {
    double sums[MOST_PARTIAL_SUMS] = {0}, total = 0;
    run(pool, MOST_PARTIAL_SUMS, rsp_divide_up(count, MOST_PARTIAL_SUMS),
        (job){square_part, .a = {.width = count}, .vector = values, .sums = sums});
    for (int i = 0; i < MOST_PARTIAL_SUMS; i++) total += sums[i];
    return total;
}

static void adamw_stretch(const job *j, int64_t stretch) {
    const adamw_step s = *j->step;
    const float *gradients = j->vector;
    float *values = j->a.data, *firsts = j->b.data, *seconds = j->c.data;
    for (int64_t i = stretch * TASK_FLOATS, n = rsp_min(i + TASK_FLOATS, j->a.width); i < n; i += LANES) {
        vec gradient = vec_mul(vec_get(gradients + i, n - i), vec_splat(s.gradient_scale));
        vec first =
            vec_fma(vec_get(firsts + i, n - i), vec_splat(s.beta1), vec_mul(gradient, vec_splat(s.rest1)));
        vec second = vec_fma(vec_get(seconds + i, n - i), vec_splat(s.beta2),
                             vec_mul(vec_mul(gradient, gradient), vec_splat(s.rest2)));
        vec move = vec_div(first, vec_fma(vec_sqrt(second), vec_splat(s.second_scale), vec_splat(s.epsilon)));
        vec_put(firsts + i, n - i, first);
        vec_put(seconds + i, n - i, second);
        vec_put(
            values + i, n - i,
            vec_fma(move, vec_splat(-s.step_size), vec_mul(vec_get(values + i, n - i), vec_splat(s.kept))));
    }
}

static void adamw(rsp_pool *pool, float *values, const float *gradients, float *first, float *second,
                  int64_t count, const adamw_step *step) {
    run(pool, rsp_divide_up(count, TASK_FLOATS), TASK_FLOATS,
        (job){adamw_stretch, .a = {values, 1, count}, .b = {first, 1, count}, .c = {second, 1, count},
              .vector = gradients, .step = step});
}

const layer_kernels FOR_THIS_ISA(layer_kernels) = {
    norm_forward, norm_backward,   swiglu_forward, swiglu_backward, rotate,
    start_rows,   add_column_sums, sum_of_squares, adamw,
};
