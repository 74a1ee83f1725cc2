/* Forward's online softmax, and the state that one launch leaves for the next.
 *
 * The general variant serves exact mode, so nothing in it may depend on where a launch ends: each of a row's
 * four lanes keeps the whole sum. A tile in which a row sees no key changes none of its bits. */
#ifndef RSP_CUDA_KERNELS_SOFTMAX_CUH
#define RSP_CUDA_KERNELS_SOFTMAX_CUH

#include "cuda/kernels/scores.cuh"

namespace {

/* Of a lane's two queries. */
template <rsp_variant VARIANT> struct softmax {
    static constexpr bool HAS_WHOLE_SUMS = VARIANT == RSP_GENERAL;

    float maximum[2], sum[2]; /* the maximum in units of log 2 */
    float rescale[2];         /* what the latest tile did to both, and has yet to do to `out` */
    float out[DIM / 2];       /* before division */

    /* A sink is a key without a value that every query has seen already. */
    DEVICE void load(const arguments &a, const task &t, int row) {
        const float sink = a.scores.sinks ? __fmul_rn(a.scores.sinks[t.head], LOG2_E) : -INFINITY;
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int token = t.item.row + row + 8 * i;
            const bool resumes = row + 8 * i < t.item.rows && a.visits[token].first < a.launch;
            const float2 state = resumes
                                     ? *reinterpret_cast<float2 *>(row_of<float>(a.statistics, token, t.head))
                                     : make_float2(sink, sink == -INFINITY ? 0 : 1);
            maximum[i] = state.x, sum[i] = HAS_WHOLE_SUMS || first_column() == 0 ? state.y : 0;
            const float *from = row_of<float>(a.sums, token, t.head) + first_column();
            const int width = resumes ? static_cast<int>(a.sums.width) : 0;
            UNROLL
            for (int j = 0; j < DIM / 8; j++, from += 8) {
                const float2 two =
                    8 * j < width ? *reinterpret_cast<const float2 *>(from) : make_float2(0, 0);
                out[4 * j + 2 * i] = two.x, out[4 * j + 2 * i + 1] = two.y;
            }
        }
    }

    /* From products q.k to the weights of their values, in place. */
    template <int N>
    DEVICE void add_tile(float (&x)[N], const arguments &a, const tile &at, int own_row, pairs visible) {
        if (VARIANT == RSP_GENERAL && a.scores.is_capped) apply_cap(x, a);
        if (VARIANT == RSP_GENERAL) add_modifiers<RSP_QUERIES>(x, a, at, own_row);
        if (at.bitmap != RSP_FULL_TILE) replace_all_but(x, visible, -INFINITY);
        UNROLL
        for (int i = 0; i < 2; i++) {
            float highest = -INFINITY, added = 0;
            UNROLL
            for (int column = 0; column < N / 2; column++) highest = fmaxf(highest, x[element_at(i, column)]);
            highest = fmaxf(maximum[i], __fmul_rn(row_max(highest), a.scores.factor));
            const float base = highest == -INFINITY ? 0 : highest;
            rescale[i] = fast_exp2(maximum[i] - base), maximum[i] = highest;
            UNROLL
            for (int column = 0; column < N / 2; column++) {
                float &weight = x[element_at(i, column)];
                weight = fast_exp2(fmaf(weight, a.scores.factor, -base)), added += weight;
            }
            sum[i] = fmaf(sum[i], rescale[i], HAS_WHOLE_SUMS ? row_sum(added) : added);
        }
        if (VARIANT == RSP_GENERAL && has_dropout(a))
            replace_all_but(x, kept_pairs<RSP_QUERIES, N>(a, at, own_row), 0);
    }

    DEVICE void rescale_output() {
        UNROLL
        for (int e = 0; e < DIM / 2; e++) out[e] *= rescale[row_in_lane(e)];
    }

    DEVICE void store(const arguments &a, const task &t, int row) const {
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int token = t.item.row + row + 8 * i;
            const float total = HAS_WHOLE_SUMS ? sum[i] : row_sum(sum[i]);
            if (row + 8 * i >= t.item.rows) continue;
            if (a.visits[token].last == a.launch)
                finish(a, token, t.head, i, total);
            else
                keep(a, token, t.head, i, total);
        }
    }

  private:
    DEVICE void keep(const arguments &a, int token, int head, int i, float total) const {
        if (first_column() == 0)
            *reinterpret_cast<float2 *>(row_of<float>(a.statistics, token, head)) =
                make_float2(maximum[i], total);
        float *to = row_of<float>(a.sums, token, head) + first_column();
        UNROLL
        for (int j = 0; j < DIM / 8; j++, to += 8)
            if (8 * j < static_cast<int>(a.sums.width))
                *reinterpret_cast<float2 *>(to) = make_float2(out[4 * j + 2 * i], out[4 * j + 2 * i + 1]);
    }

    /* Adding 0 drops the sign of a zero, which would depend on tiles in which the query saw nothing. */
    DEVICE void finish(const arguments &a, int token, int head, int i, float total) const {
        const float share = total == 0 ? 0 : __fdividef(dropout_factor<VARIANT>(a), total);
        if (first_column() == 0) *row_of<float>(a.lse, token, head) = fmaf(maximum[i], LN_2, logf(total));
        uint16_t *to = row_of<uint16_t>(a.out, token, head) + first_column();
        UNROLL
        for (int j = 0; j < DIM / 8; j++, to += 8)
            if (8 * j < static_cast<int>(a.out.width))
                *reinterpret_cast<uint32_t *>(to) =
                    pack(fmaf(out[4 * j + 2 * i], share, 0), fmaf(out[4 * j + 2 * i + 1], share, 0));
    }
};

} // namespace

#endif
