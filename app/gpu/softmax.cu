/* From a chunk of logits to log-probs and entropy and back, and the kernels on loss terms. */
#include "gpu/vectors.cuh"

namespace {

/* A row is summed in so many parts, each by a warp, so that a short chunk still fills the GPU. */
constexpr int64_t PARTS = 8;
constexpr float NO_LOGIT = -1e30F;

/* Of some logits x, with e = exp((x - maximum) scale): the sums of e and of e (x - maximum). */
struct partial_softmax {
    float maximum, sum, weighted;

    DEVICE void raise(float to, float scale) {
        const float rescale = expf((maximum - to) * scale);
        weighted = (weighted + sum * (maximum - to)) * rescale, sum *= rescale, maximum = to;
    }
};

struct row_statistics {
    partial_softmax parts[PARTS];
    float maximum, log_sum, entropy;
};
static_assert(sizeof(row_statistics) + sizeof(int64_t) <= GPU_SOFTMAX_BYTES);

DEVICE row_statistics &statistics_of(const softmax_work &w, int64_t row) {
    return static_cast<row_statistics *>(w.statistics)[row];
}

} // namespace

void gpu_softmax_forward(device *d, softmax_work w) {
    for_each_row(d, w.logits.rows * PARTS, [=] __device__(int64_t warp, int64_t first) {
        const int64_t row = warp / PARTS, part = warp % PARTS;
        partial_softmax own = {NO_LOGIT, 0, 0};
        for (int64_t column = part * WARP_WIDTH + first; column < w.logits.width;
             column += PARTS * WARP_WIDTH) {
            const floats x = load(w.logits, row, column, NO_LOGIT);
            float maximum = own.maximum;
            EACH(i) maximum = fmaxf(maximum, x[i]);
            own.raise(maximum, w.scale);
            floats e;
            EACH(i) e[i] = expf((x[i] - maximum) * w.scale);
            own.sum += total(e), own.weighted += total(e * (x - maximum));
        }
        float maximum = own.maximum;
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            maximum = fmaxf(maximum, __shfl_xor_sync(~0U, maximum, distance));
        own.raise(maximum, w.scale);
        own.sum = sum_over(WARP, own.sum), own.weighted = sum_over(WARP, own.weighted);
        if (first == 0) statistics_of(w, row).parts[part] = own;
    });
    for_each(d, w.logits.rows, 1, [=] __device__(int64_t row, int64_t /* item */) {
        row_statistics &s = statistics_of(w, row);
        float maximum = NO_LOGIT, sum = 0, weighted = 0;
        for (const partial_softmax &part : s.parts) maximum = fmaxf(maximum, part.maximum);
        for (partial_softmax part : s.parts)
            part.raise(maximum, w.scale), sum += part.sum, weighted += part.weighted;
        s.maximum = maximum, s.log_sum = logf(sum), s.entropy = s.log_sum - weighted / sum * w.scale;
        const float target = *reinterpret_cast<const float *>(address_of(w.logits, row, w.targets[row]));
        if (w.logprobs) w.logprobs[row] = (target - maximum) * w.scale - s.log_sum;
        if (w.entropy) w.entropy[row] = s.entropy;
    });
}

/* By a scaled logit, the log-prob's derivative is [it is the target] - p, and the entropy's -p (log p +
 * entropy). */
void gpu_softmax_backward(device *d, softmax_work w) {
    for_each_vector(d, w.logits, [=] __device__(int64_t row, int64_t column) {
        const row_statistics &s = statistics_of(w, row);
        const float d_logprob = w.d_logprobs ? w.d_logprobs[row] : 0,
                    d_entropy = w.d_entropy ? w.d_entropy[row] : 0;
        const int64_t target = w.targets[row] - column;
        floats x = (load(w.logits, row, column) - s.maximum) * w.scale - s.log_sum;
        EACH(i)
        x[i] = (i == target ? d_logprob : 0) - expf(x[i]) * (d_logprob + d_entropy * (x[i] + s.entropy));
        store(w.d_logits, row, column, x * w.scale);
    });
}

void gpu_fill_missing(device *d, float *values, const float *logprobs, int64_t count) {
    for_each(d, count, 1, [=] __device__(int64_t term, int64_t /* item */) {
        if (isnan(values[term])) values[term] = isfinite(logprobs[term]) ? logprobs[term] : 0;
    });
}

/* A maximum is the same in any order. */
void gpu_rate_terms(device *d, uint64_t *worst, const float *logprobs, const float *d_logprobs,
                    const int64_t *samples, int64_t first_sample, int64_t count) {
    auto *highest = reinterpret_cast<unsigned long long *>(worst);
    for (int64_t first = 0; first < count; first += GPU_INDICES) {
        const int64_t terms = rsp_min(count - first, GPU_INDICES),
                      *own = queue_indices(d, samples + first, terms);
        for_each(d, terms, 1, [=] __device__(int64_t term, int64_t /* item */) {
            const uint64_t rating =
                term_rating(logprobs[first + term], d_logprobs[first + term], first_sample + own[term]);
            if (rating > *highest) atomicMax(highest, static_cast<unsigned long long>(rating));
        });
    }
}
