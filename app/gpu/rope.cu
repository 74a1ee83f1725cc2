/* RoPE, together with the norm of each head where there is one. A few lanes share a head, and each holds a
 * vector of its first half and the vector of the second half that pairs with it. */
#include "gpu/vectors.cuh"

/* Whole turns are taken off in double precision, and the rest fits a float. */
void gpu_fill_angles(device *d, matrix angles, const rope_frequencies *rope, const int64_t *positions) {
    const rope_frequencies own = *rope;
    for (int64_t first = 0; first < angles.rows && own.count > 0; first += GPU_INDICES) {
        const int64_t tokens = rsp_min(angles.rows - first, GPU_INDICES);
        const int64_t *at = queue_indices(d, positions + first, tokens);
        for_each(d, tokens, own.count, [=] __device__(int64_t token, int64_t i) {
            const double turns = static_cast<double>(at[token]) * own.per_position[i] * (M_1_PI / 2);
            float sine, cosine, *to = reinterpret_cast<float *>(address_of(angles, first + token, i));
            sincospif(static_cast<float>(2 * (turns - rint(turns))), &sine, &cosine);
            to[0] = static_cast<float>(own.amplitude) * cosine,
            to[own.count] = static_cast<float>(own.amplitude) * sine;
        });
    }
}

namespace {

struct halves {
    floats low, high;
};

/* A lane's part of a head. One that is past the last token loads zeros and stores nothing, but meets its
 * warp. */
struct place {
    int64_t token, head, column, half; /* the head as its first column */
    bool exists;

    DEVICE matrix half_of(matrix m, int64_t start) const {
        m.data = exists && m.data ? address_of(m, 0, start) : nullptr, m.width = half;
        return m;
    }
    DEVICE halves get(const matrix &m, int64_t row, int64_t start) const {
        return {load(half_of(m, start), row, column), load(half_of(m, start + half), row, column)};
    }
    DEVICE halves get(const matrix &m) const { return get(m, token, head); }
    DEVICE void put(const matrix &m, const halves &x) const {
        if (!exists) return;
        store(half_of(m, head), token, column, x.low);
        store(half_of(m, head + half), token, column, x.high);
    }
};

template <typename Work> struct by_head {
    rotation r;
    int lanes;
    Work work;
    DEVICE void operator()(int64_t warp, int64_t lane) const {
        const int64_t head = (warp * WARP + lane) / lanes, token = head / r.count;
        const int64_t start = (head - token * r.count) * r.head_stride;
        work(r, place{token, start, lane % lanes * WIDE, r.angles.width / 2, token < r.heads.rows}, lanes);
    }
};

template <typename Work> void for_each_head(device *d, const rotation &r, Work work) {
    int lanes = 1;
    while (lanes * int64_t{WIDE} < r.angles.width / 2) lanes *= 2;
    for_each(d, rsp_divide_up(r.heads.rows * r.count * lanes, WARP), WARP, by_head<Work>{r, lanes, work});
}

DEVICE halves rotated(const rotation &r, const place &at, const halves &x, float direction) {
    const halves angles = at.get(r.angles, at.token, 0);
    const floats cosines = angles.low, sines = angles.high * direction;
    return {x.low * cosines - x.high * sines, x.low * sines + x.high * cosines};
}

DEVICE halves operator*(const halves &a, const halves &b) { return {a.low * b.low, a.high * b.high}; }
DEVICE halves operator*(const halves &a, float b) { return {a.low * b, a.high * b}; }

DEVICE float mean_of(const rotation &r, int lanes, const halves &x) {
    return sum_over(lanes, total(x.low + x.high)) / static_cast<float>(r.heads.width);
}

DEVICE float scale_of(const rotation &r, int lanes, const halves &x) {
    return 1 / sqrtf(mean_of(r, lanes, x * x) + r.norm.epsilon);
}

void rotate_in_place(device *d, const rotation &all, float direction) {
    for_each_head(d, all, [=] __device__(const rotation &r, const place &at, int /* lanes */) {
        at.put(r.heads, rotated(r, at, at.get(r.heads), direction));
    });
}

matrix weight_of(const rotation &r) { return matrix_of(r.norm.weight, RSP_F32, 1, r.x.width); }

} // namespace

void gpu_rotate_forward(device *d, rotation all) {
    if (!all.norm.weight) return rotate_in_place(d, all, 1);
    const matrix weight = weight_of(all);
    for_each_head(d, all, [=] __device__(const rotation &r, const place &at, int lanes) {
        const halves x = at.get(r.x);
        at.put(r.heads, rotated(r, at, x * scale_of(r, lanes, x) * at.get(weight, 0, 0), 1));
    });
}

/* The norm's part is as in norms.cu. */
void gpu_rotate_backward(device *d, rotation all) {
    if (!all.norm.weight) return rotate_in_place(d, all, -1);
    const matrix weight = weight_of(all);
    for_each_head(d, all, [=] __device__(const rotation &r, const place &at, int lanes) {
        const halves x = at.get(r.x), gradient = rotated(r, at, at.get(r.heads), -1);
        const float scale = scale_of(r, lanes, x);
        const halves u = x * scale, g = gradient * at.get(weight, 0, 0), along = u * mean_of(r, lanes, g * u);
        at.put(r.d_x, halves{g.low - along.low, g.high - along.high} * scale);
        at.put(r.heads, gradient * u);
    });
    gpu_add_folded_sums(d, all.d_weight, matrix_columns(all.heads, 0, all.count * all.head_stride),
                        all.count);
}
