/* Implements the CPU's kernels, and is compiled once for each instruction set. Each kernel is a function
 * on one row, or one chunk of a flat array, and a call that runs it on all of them. */
#include "base/dropout.h"
#include "base/vector/vector.h"
#include "device/cpu.h"

enum {
    TASK_FLOATS = 1 << 15,
    MOST_PARTIAL_SUMS = 64,
    RUN = 256 /* terms summed before they join a larger sum */
};

typedef struct job job;
struct job {
    void (*work)(const job *j, int64_t index);
    int64_t count, tasks;
    matrix a, b, c;
    const float *vector;
    float number;
    norm_weights norm;
    activation activation;
    dropout_mask mask;
    int64_t heads, head_stride;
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

static void run(device *d, int64_t count, int64_t floats_each, job j) {
    j.count = count;
    j.tasks = rsp_min(count, rsp_divide_up(count * floats_each, TASK_FLOATS));
    rsp_cpu_run(cpu_of(d)->threads, j.tasks, run_task, &j);
}

static float *row_of(matrix t, int64_t row) { return (float *)t.data + row * t.stride; }

/* A row as a norm sees it: (x - mean) scale. */
typedef struct row_statistics {
    float mean, scale;
} row_statistics;

INLINE vec centred(const float *x, int64_t left, float mean) {
    return vec_sub(vec_get_or(x, left, mean), vec_splat(mean));
}

static row_statistics statistics_of(const float *x, int64_t n, norm_weights settings) {
    vec sum = vec_splat(0), squares = vec_splat(0);
    for (int64_t i = 0; settings.bias && i < n; i += LANES) sum = vec_add(sum, vec_get(x + i, n - i));
    float mean = vec_total(sum) / (float)n;
    for (int64_t i = 0; i < n; i += LANES) {
        vec difference = centred(x + i, n - i, mean);
        squares = vec_fma(difference, difference, squares);
    }
    return (row_statistics){mean, 1 / sqrtf(vec_total(squares) / (float)n + settings.epsilon)};
}

static void norm_row(const job *j, int64_t row) {
    float *out = row_of(j->a, row);
    const float *x = row_of(j->c, row), *weight = j->norm.weight, *bias = j->norm.bias;
    int64_t n = j->a.width;
    row_statistics s = statistics_of(x, n, j->norm);
    for (int64_t i = 0; i < n; i += LANES) {
        vec y =
            vec_mul(vec_mul(centred(x + i, n - i, s.mean), vec_splat(s.scale)), vec_get(weight + i, n - i));
        if (bias) y = vec_add(y, vec_get(bias + i, n - i));
        vec_put(out + i, n - i, j->b.data ? vec_add(y, vec_get(row_of(j->b, row) + i, n - i)) : y);
    }
}

static void norm_forward(device *d, matrix out, matrix residual, matrix x, norm_weights n) {
    run(d, x.rows, x.width, (job){norm_row, .a = out, .b = residual, .c = x, .norm = n});
}

/* With u = (x - mean) scale and g = d_out weight:  d_x = (g - u mean(g u)) scale, less mean(g) scale if
 * centred. */
static void norm_row_backward(const job *j, int64_t row) {
    float *d_x = row_of(j->a, row), *d_out = row_of(j->b, row);
    const float *x = row_of(j->c, row), *weight = j->norm.weight;
    int64_t n = j->a.width;
    row_statistics s = statistics_of(x, n, j->norm);
    vec scale = vec_splat(s.scale), sum = vec_splat(0);
    for (int64_t i = 0; i < n; i += LANES)
        sum = vec_fma(vec_mul(vec_get(d_out + i, n - i), vec_get(weight + i, n - i)),
                      centred(x + i, n - i, s.mean), sum);
    vec minus_mean = vec_splat(-vec_total(sum) * s.scale / (float)n);
    vec mean_g = vec_splat(j->norm.bias ? vec_dot(d_out, weight, n) / (float)n : 0);
    for (int64_t i = 0; i < n; i += LANES) {
        vec u = vec_mul(centred(x + i, n - i, s.mean), scale), d = vec_get(d_out + i, n - i);
        vec g = vec_sub(vec_mul(d, vec_get(weight + i, n - i)), mean_g);
        vec_put(d_x + i, n - i, vec_fma(vec_fma(u, minus_mean, g), scale, vec_get(d_x + i, n - i)));
        vec_put(d_out + i, n - i, vec_mul(d, u));
    }
}

static void norm_backward(device *d, matrix d_x, matrix d_out, matrix x, norm_weights n) {
    run(d, x.rows, x.width, (job){norm_row_backward, .a = d_x, .b = d_out, .c = x, .norm = n});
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

/* A GELU is x times a factor that rises from 0 to 1. */
typedef struct gelu_factor {
    vec value, slope;
} gelu_factor;

/* The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7. */
INLINE gelu_factor normal_factor_of(vec x) {
    vec zero = vec_splat(0), one = vec_splat(1), size = vec_if_less(x, zero, vec_sub(zero, x), x);
    vec density = vec_exp2(vec_mul(vec_mul(x, x), vec_splat(-LOG2_E / 2)));
    vec t = vec_div(one, vec_fma(size, vec_splat(0.3275911F * (float)M_SQRT1_2), one));
    vec series = vec_fma(vec_splat(1.061405429F), t, vec_splat(-1.453152027F));
    series = vec_fma(series, t, vec_splat(1.421413741F));
    series = vec_fma(series, t, vec_splat(-0.284496736F));
    series = vec_fma(series, t, vec_splat(0.254829592F));
    vec tail = vec_mul(vec_mul(series, t), vec_mul(density, vec_splat(0.5F)));
    return (gelu_factor){vec_if_less(x, zero, tail, vec_sub(one, tail)),
                         vec_mul(density, vec_splat((float)(M_2_SQRTPI * M_SQRT1_2 / 2)))};
}

/* (1 + tanh(u)) / 2 = sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3). */
INLINE gelu_factor tanh_factor_of(vec x) {
    const float linear = (float)(2 * M_2_SQRTPI * M_SQRT1_2), cubic = 0.044715F * linear;
    vec square = vec_mul(x, x);
    vec value = vec_sigmoid(vec_mul(x, vec_fma(square, vec_splat(cubic), vec_splat(linear))));
    return (gelu_factor){value, vec_mul(vec_mul(value, vec_sub(vec_splat(1), value)),
                                        vec_fma(square, vec_splat(3 * cubic), vec_splat(linear)))};
}

INLINE gelu_factor gelu_factor_of(const job *j, vec x) {
    return j->activation == GELU ? normal_factor_of(x) : tanh_factor_of(x);
}

static void gelu_row(const job *j, int64_t row) {
    for (int64_t i = 0, n = j->a.width; i < n; i += LANES) {
        vec x = vec_get(row_of(j->b, row) + i, n - i);
        vec_put(row_of(j->a, row) + i, n - i, vec_mul(x, gelu_factor_of(j, x).value));
    }
}

static void gelu_row_backward(const job *j, int64_t row) {
    float *d_out = row_of(j->a, row), *up = row_of(j->b, row);
    for (int64_t i = 0, n = j->a.width; i < n; i += LANES) {
        vec x = vec_get(up + i, n - i);
        gelu_factor s = gelu_factor_of(j, x);
        vec_put(up + i, n - i, vec_mul(vec_get(d_out + i, n - i), vec_fma(x, s.slope, s.value)));
        vec_put(d_out + i, n - i, vec_mul(x, s.value));
    }
}

static void activate_forward(device *d, activation kind, matrix out, matrix up) {
    run(d, up.rows, up.width,
        (job){kind == SWIGLU ? swiglu_row : gelu_row, .a = out, .b = up, .activation = kind});
}

static void activate_backward(device *d, activation kind, matrix d_out, matrix up) {
    run(d, up.rows, up.width,
        (job){kind == SWIGLU ? swiglu_row_backward : gelu_row_backward, .a = d_out, .b = up,
              .activation = kind});
}

static void rotate_row(const job *j, int64_t row) {
    int64_t n = j->b.width / 2;
    const float *cosines = row_of(j->b, row), *sines = cosines + n;
    for (int64_t head = 0; head < j->heads; head++) {
        float *xs = row_of(j->a, row) + head * j->head_stride, *ys = xs + n;
        for (int64_t i = 0; i < n; i += LANES) {
            vec cosine = vec_get(cosines + i, n - i),
                sine = vec_mul(vec_get(sines + i, n - i), vec_splat(j->number));
            vec x = vec_get(xs + i, n - i), y = vec_get(ys + i, n - i);
            vec_put(xs + i, n - i, vec_sub(vec_mul(x, cosine), vec_mul(y, sine)));
            vec_put(ys + i, n - i, vec_fma(x, sine, vec_mul(y, cosine)));
        }
    }
}

static void drop_row(const job *j, int64_t row) {
    uint64_t stream = rsp_dropout_stream(j->mask.seed, 0, j->mask.indices[row]);
    uint32_t low = (uint32_t)stream, high = (uint32_t)(stream >> 32),
             threshold = rsp_dropout_threshold(j->mask.probability);
    float kept = 1 / (1 - j->mask.probability), factors[LANES];
    for (int64_t i = 0, n = j->a.width; i < n; i += LANES) {
        for (uint32_t lane = 0; lane < LANES; lane++)
            factors[lane] = rsp_dropout_draw(low, high, (uint32_t)i + lane) < threshold ? 0 : kept;
        vec y = vec_mul(vec_get(row_of(j->c, row) + i, n - i), vec_load(factors));
        vec_put(row_of(j->a, row) + i, n - i,
                j->b.data ? vec_add(y, vec_get(row_of(j->b, row) + i, n - i)) : y);
    }
}

static void drop(device *d, matrix out, matrix residual, matrix x, dropout_mask mask) {
    run(d, x.rows, x.width, (job){drop_row, .a = out, .b = residual, .c = x, .mask = mask});
}

static void start_row(const job *j, int64_t row) {
    int64_t n = j->a.width;
    for (int64_t i = 0; i < n; i += LANES) {
        vec x = j->b.data ? vec_get(row_of(j->b, row) + i, n - i) : vec_splat(0);
        vec_put(row_of(j->a, row) + i, n - i, j->vector ? vec_add(x, vec_get(j->vector + i, n - i)) : x);
    }
}

/* out = x + bias. Either may be missing. */
static void start_rows(device *d, matrix out, matrix x, const float *bias) {
    run(d, out.rows, out.width, (job){start_row, .a = out, .b = x, .vector = bias});
}

static void copy(device *d, matrix out, matrix x) { start_rows(d, out, x, NULL); }

static rsp_matrix gemm_operand(matrix x) {
    return x.is_transposed ? rsp_transposed(x.data, x.stride) : rsp_row_major(x.data, x.stride);
}

static void gemm(device *d, matrix out, matrix a, matrix b, matrix addend, const void *bias) {
    if (bias || (addend.data && addend.data != out.data)) start_rows(d, out, addend, bias);
    rsp_cpu_gemm(cpu_of(d)->threads,
                 &(rsp_gemm){out.rows, out.width, a.is_transposed ? a.rows : a.width, gemm_operand(a),
                             gemm_operand(b), out.data, out.stride, addend.data || bias});
}

enum { STRIP_VECTORS = 8, STRIP = STRIP_VECTORS * LANES };

static void sum_strip(const job *j, int64_t strip) {
    matrix terms = j->b;
    int64_t first = strip * STRIP, n = rsp_min(terms.width - first, STRIP);
    for (int64_t start = 0; start < terms.rows; start += RUN) {
        vec sums[STRIP_VECTORS];
        for (int i = 0; i < STRIP_VECTORS; i++) sums[i] = vec_splat(0);
        for (int64_t row = start; row < rsp_min(start + RUN, terms.rows); row++)
            for (int64_t i = 0; i < n; i += LANES)
                sums[i / LANES] = vec_add(sums[i / LANES], vec_get(row_of(terms, row) + first + i, n - i));
        for (int64_t i = 0; i < n; i += LANES)
            vec_put(row_of(j->a, 0) + first + i, n - i,
                    vec_add(vec_get(row_of(j->a, 0) + first + i, n - i), sums[i / LANES]));
    }
}

static void add_column_sums(device *d, float *sums, matrix terms) {
    run(d, rsp_divide_up(terms.width, STRIP), terms.rows * STRIP,
        (job){sum_strip, .a = {.data = sums}, .b = terms});
}

static void rotate(device *d, rotation r, float direction) {
    run(d, r.angles.rows, r.count * r.angles.width,
        (job){rotate_row, .a = r.heads, .b = r.angles, .heads = r.count, .head_stride = r.head_stride,
              .number = direction});
}

static matrix head_of(rotation r, matrix first, int64_t head) {
    return matrix_columns(first, head * r.head_stride, first.width);
}

static void rotate_forward(device *d, rotation r) {
    for (int64_t head = 0; r.norm.weight && head < r.count; head++)
        norm_forward(d, head_of(r, r.heads, head), NO_MATRIX, head_of(r, r.x, head), r.norm);
    rotate(d, r, 1);
}

static void rotate_backward(device *d, rotation r) {
    rotate(d, r, -1);
    for (int64_t head = 0; r.norm.weight && head < r.count; head++) {
        copy(d, head_of(r, r.d_x, head), NO_MATRIX);
        norm_backward(d, head_of(r, r.d_x, head), head_of(r, r.heads, head), head_of(r, r.x, head), r.norm);
        add_column_sums(d, r.d_weight, head_of(r, r.heads, head));
    }
}

static void add_chunk(const job *j, int64_t chunk) {
    float *to = j->a.data;
    for (int64_t i = chunk * TASK_FLOATS, n = rsp_min(i + TASK_FLOATS, j->a.width); i < n; i += LANES)
        vec_put(to + i, n - i, vec_add(vec_get(to + i, n - i), vec_get(j->vector + i, n - i)));
}

static void add(device *d, float *to, const float *from, int64_t count) {
    run(d, rsp_divide_up(count, TASK_FLOATS), TASK_FLOATS,
        (job){add_chunk, .a = {to, 1, count}, .vector = from});
}

static void square_part(const job *j, int64_t part) {
    int64_t end = rsp_cut(j->a.width, j->count, part + 1);
    double sum = 0;
    for (int64_t i = rsp_cut(j->a.width, j->count, part); i < end; i += (int64_t)RUN * LANES)
        sum += vec_dot(j->vector + i, j->vector + i, rsp_min(end - i, (int64_t)RUN * LANES));
    j->sums[part] = sum;
}

static void sum_squares(device *d, double *sum, const float *values, int64_t count) {
    double sums[MOST_PARTIAL_SUMS] = {0};
    run(d, MOST_PARTIAL_SUMS, rsp_divide_up(count, MOST_PARTIAL_SUMS),
        (job){square_part, .a = {.width = count}, .vector = values, .sums = sums});
    *sum = 0;
    for (int i = 0; i < MOST_PARTIAL_SUMS; i++) *sum += sums[i];
}

static void adamw_chunk(const job *j, int64_t chunk) {
    const adamw_step s = *j->step;
    const float *gradients = j->vector;
    float *values = j->a.data, *firsts = j->b.data, *seconds = j->c.data;
    for (int64_t i = chunk * TASK_FLOATS, n = rsp_min(i + TASK_FLOATS, j->a.width); i < n; i += LANES) {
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

static void adamw(device *d, adamw_arrays a, adamw_step step) {
    run(d, rsp_divide_up(a.values.width, TASK_FLOATS), TASK_FLOATS,
        (job){adamw_chunk, .a = a.values, .b = a.first, .c = a.second, .vector = a.gradients.data,
              .step = &step});
}

cpu_kernels FOR_THIS_ISA(add_cpu_kernels);

void FOR_THIS_ISA(add_cpu_kernels)(device *table) {
    table->gemm = gemm, table->copy = copy, table->add = add, table->add_column_sums = add_column_sums;
    table->norm_forward = norm_forward, table->norm_backward = norm_backward;
    table->rotate_forward = rotate_forward, table->rotate_backward = rotate_backward;
    table->activate_forward = activate_forward, table->activate_backward = activate_backward;
    table->drop = drop, table->sum_squares = sum_squares, table->adamw = adamw;
}
