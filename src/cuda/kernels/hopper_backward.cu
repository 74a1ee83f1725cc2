/* Backward on sm_90a. A thread block owns keys, and keeps their dK and dV in registers while it walks the
 * queries. Scores are held as [keys, queries], so that they feed both from registers. Each tile adds its
 * share of dQ to global memory, in whatever order the thread blocks get there. */
#include "cuda/kernels/gradients.cuh"
#include "cuda/kernels/hopper.cuh"

namespace {

/* At 256, dK and dV together do not fit one consumer's registers. */
constexpr bool IS_WIDE = DIM == 256;
constexpr int KEYS = IS_WIDE ? 64 : 128;
constexpr int QUERIES = DIM == 64 ? 128 : 64;

enum { D_SCORES_BARRIER = 1, PROBABILITIES_BARRIER, DQ_BARRIER /* and the next: one for each consumer */ };
enum { DQ_BOX_ROWS = 64, DQ_BOX_COLUMNS = PANEL_ROW_BYTES / sizeof(float) };

struct parameters {
    CUtensorMap q, k, v, d_out, dq;
    arguments a;
};

struct storage {
    shared_tile<KEYS> k, v;
    shared_tile<QUERIES> q[SLOTS], d_out[SLOTS];
    shared_tile<KEYS, QUERIES> d_scores[IS_WIDE ? 1 : SLOTS];
#if RSP_KERNEL_DIM == 256
    float4 probabilities[8][WARPGROUP];
#else
    float dq[2][2][DQ_BOX_ROWS][DQ_BOX_COLUMNS]; /* two boxes for each consumer */
#endif
    task current; /* comes with k and v */
    tile_note notes[SLOTS];
    column_statistics<QUERIES> statistics[SLOTS];
    handover keys, queries[SLOTS];
};

/* All lanes fetch statistics, and the first does the rest. */
DEVICE void load_queries(storage &s, const parameters &p, const tile_note &note, unsigned n) {
    const unsigned slot = n % SLOTS;
    float2 statistics[QUERIES / 32];
    UNROLL
    for (int i = 0; i < QUERIES / 32; i++)
        statistics[i] = statistics_of(p.a, note.at.column + 32 * i + lane_index(), note.at.head);
    mbarrier_wait(&s.queries[slot].empty, empty_parity(n / SLOTS));
    UNROLL
    for (int i = 0; i < QUERIES / 32; i++) s.statistics[slot].set(32 * i + lane_index(), statistics[i]);
    __syncwarp();
    if (lane_index() > 0) return;
    s.notes[slot] = note;
    mbarrier_expect(&s.queries[slot].full, sizeof s.q[0] + sizeof s.d_out[0]);
    load(s.q[slot], p.q, note.at.head, note.at.column, s.queries[slot]);
    load(s.d_out[slot], p.d_out, note.at.head, note.at.column, s.queries[slot]);
}

DEVICE void load_keys(storage &s, const parameters &p, unsigned tasks) {
    const task t = task_or_end<RSP_KEYS>(p.a, atomicAdd(p.a.next_task, 1));
    mbarrier_wait(&s.keys.empty, empty_parity(tasks));
    s.current = t;
    if (t.item.rows == 0) return mbarrier_arrive(&s.keys.full);
    mbarrier_expect(&s.keys.full, sizeof s.k + sizeof s.v);
    load(s.k, p.k, t.kv_head, t.item.row, s.keys);
    load(s.v, p.v, t.kv_head, t.item.row, s.keys);
}

/* One warp, with few registers. */
DEVICE void produce(storage &s, const parameters &p) {
    const task &t = s.current;
    for (unsigned tasks = 0, n = 0;; tasks++) {
        if (lane_index() == 0) load_keys(s, p, tasks);
        __syncwarp();
        if (t.item.rows == 0) return;
        NO_UNROLL
        for (tile at = first_tile(p.a, t);; at = next_tile<QUERIES>(p.a, t, at)) {
            const bool ends = is_last(t, at);
            load_queries(s, p, {at, ends}, n++);
            if (ends) break;
        }
    }
}

/* A warp's 16 rows, from `first_row` on. */
template <int COLUMNS>
DEVICE void store_rows(shared_tile<KEYS, COLUMNS> &to, int first_row, const uint32_t (&x)[COLUMNS / 4]) {
    const int lane = lane_index();
    UNROLL
    for (int j = 0; j < COLUMNS / 16; j++)
        stmatrix(&to.panels[j / 4][first_row + lane % 16][((j % 4 * 2 + lane / 16) ^ lane % 8) * 16],
                 &x[4 * j]);
}

#if RSP_KERNEL_DIM < 256
/* `dq` is transposed, [64 columns, 64 queries], which lets it go to the boxes without bank conflicts. Four
 * addresses with constant offsets, or the compiler keeps 32 and spills. */
DEVICE void store_dq(float (&boxes)[2][DQ_BOX_ROWS][DQ_BOX_COLUMNS], const float (&dq)[32], float scale) {
    UNROLL
    for (int e = 0; e < 4; e++) {
        const int query = first_column() + e % 2, column = row_in_warpgroup() + 8 * row_in_lane(e);
        float *to = &boxes[column / 32][query][(column % 32 / 4 ^ query) * 4 + column % 4];
        UNROLL
        for (int j = 0; j < 8; j++, to += 8 * DQ_BOX_COLUMNS) st_shared(to, dq[4 * j + e] * scale);
    }
}

/* Each consumer has 64 of the keys, and makes a square of 64 by 64 of each tile's dQ. */
template <rsp_variant VARIANT>
DEVICE unsigned attend(storage &s, const parameters &p, int consumer, unsigned n) {
    constexpr int N = QUERIES / 2;
    const arguments &a = p.a;
    const int row = 64 * consumer + row_in_warpgroup();
    const int column_panel = DIM == 128 ? consumer : 0, query_panel = DIM == 128 ? 0 : consumer;
    const bool is_first = threadIdx.x % WARPGROUP == 0;
    float dk[DIM / 2] = {}, dv[DIM / 2] = {};
    for (bool is_last = false; !is_last; n++) {
        const unsigned slot = n % SLOTS;
        const tile &at = s.notes[slot].at;
        float x[N], dx[N], dq[32];
        uint32_t probabilities[N / 2], d_scores[N / 2];
        mbarrier_wait(&s.queries[slot].full, full_parity(n / SLOTS));
        const pairs visible = visible_pairs(a, at, row);
        gemm_abt(x, s.k, 64 * consumer, s.q[slot]);
        gemm_abt(dx, s.v, 64 * consumer, s.d_out[slot]);
        if constexpr (VARIANT == RSP_PLAIN) {
            wgmma_wait<1>();
            pin_registers(x);
            to_probabilities(x, a, at, visible, s.statistics[slot]);
        }
        wgmma_wait<0>();
        pin_registers(x), pin_registers(dx);
        if constexpr (VARIANT == RSP_PLAIN)
            subtract_delta<VARIANT>(dx, a, s.statistics[slot]), multiply(dx, x);
        else
            differentiate<VARIANT, RSP_KEYS>(x, dx, a, at, s.current.item.row + row, visible,
                                             s.statistics[slot]);
        to_16_bits(probabilities, x), to_16_bits(d_scores, dx);
        store_rows(s.d_scores[slot], row / 16 * 16, d_scores);
        gemm_ab(dv, probabilities, s.d_out[slot]);

        fence_proxy_async();
        if (is_first) tma_wait_read();
        barrier_sync(D_SCORES_BARRIER, CONSUMERS);
        gemm_atb(dq, s.k.panels[column_panel], s.d_scores[slot].panels[query_panel]);
        gemm_ab(dk, d_scores, s.q[slot]);
        wgmma_wait<1>();
        pin_registers(dq), pin_registers(dv), pin_registers(probabilities);

        store_dq(s.dq[consumer], dq, a.scores.scale);
        fence_proxy_async();
        barrier_sync(DQ_BARRIER + consumer, WARPGROUP);
        if (is_first) {
            for (int box = 0; box < 2; box++)
                tma_reduce_add(&p.dq, 64 * column_panel + DQ_BOX_COLUMNS * box, at.head,
                               at.column + 64 * query_panel, s.dq[consumer][box]);
            tma_commit();
        }
        is_last = s.notes[slot].is_last;
        wgmma_wait<0>();
        pin_registers(dk), pin_registers(d_scores);
        release(s.queries[slot]);
    }
    const task t = s.current;
    __syncwarp();
    release(s.keys);
    add_to_own_rows(a.dk, t, row, t.kv_head, dk, a.scores.scale);
    add_to_own_rows(a.dv, t, row, t.kv_head, dv, dropout_factor<VARIANT>(a));
    return n;
}
#else
/* From products q.k. It hands the other consumer what the gradients of the scores are multiplied by. */
template <rsp_variant VARIANT>
DEVICE void make_probabilities(float (&x)[32], storage &s, const arguments &a, unsigned slot, pairs visible) {
    const tile &at = s.notes[slot].at;
    float factors[32];
    UNROLL
    for (float &factor : factors) factor = 1;
    if (VARIANT == RSP_GENERAL && a.scores.is_capped) apply_cap(x, a), apply_slope_of_cap(factors, x);
    if (VARIANT == RSP_GENERAL) add_modifiers<RSP_KEYS>(x, a, at, s.current.item.row + row_in_warpgroup());
    to_probabilities(x, a, at, visible, s.statistics[slot]);
    multiply(factors, x);
    UNROLL
    for (int j = 0; j < 8; j++)
        s.probabilities[j][threadIdx.x % WARPGROUP] = {factors[4 * j], factors[4 * j + 1], factors[4 * j + 2],
                                                       factors[4 * j + 3]};
    barrier_arrive(PROBABILITIES_BARRIER, CONSUMERS);
}

/* From products d_out.v. */
template <rsp_variant VARIANT>
DEVICE void make_score_gradients(float (&dx)[32], storage &s, const arguments &a, unsigned slot) {
    subtract_delta<VARIANT>(dx, a, s.statistics[slot]);
    barrier_sync(PROBABILITIES_BARRIER, CONSUMERS);
    UNROLL
    for (int j = 0; j < 8; j++) {
        const float4 factors = s.probabilities[j][threadIdx.x % WARPGROUP];
        dx[4 * j] *= factors.x, dx[4 * j + 1] *= factors.y, dx[4 * j + 2] *= factors.z,
            dx[4 * j + 3] *= factors.w;
    }
}

/* Both consumers have all 64 keys. The first makes the probabilities and dV, and the second their gradients
 * and dK. Each makes half of dQ's columns, and adds them straight from its registers. */
template <rsp_variant VARIANT>
DEVICE unsigned attend(storage &s, const parameters &p, int consumer, unsigned n) {
    const arguments &a = p.a;
    const int row = row_in_warpgroup();
    const bool makes_dk = consumer == 1, drops = VARIANT == RSP_GENERAL && has_dropout(a);
    float sums[DIM / 2] = {};
    for (bool is_last = false; !is_last; n++) {
        const unsigned slot = n % SLOTS;
        const tile &at = s.notes[slot].at;
        float x[32], dq[64];
        uint32_t narrowed[16];
        mbarrier_wait(&s.queries[slot].full, full_parity(n / SLOTS));
        const pairs visible = visible_pairs(a, at, row);
        const pairs kept = drops ? kept_pairs<RSP_KEYS, 32>(a, at, s.current.item.row + row) : pairs{};
        gemm_abt(x, makes_dk ? s.v : s.k, 0, makes_dk ? s.d_out[slot] : s.q[slot]);
        wgmma_wait<0>();
        pin_registers(x);
        if (!makes_dk) make_probabilities<VARIANT>(x, s, a, slot, visible);
        if (drops) replace_all_but(x, kept, 0);
        if (makes_dk) make_score_gradients<VARIANT>(x, s, a, slot);
        to_16_bits(narrowed, x);
        if (makes_dk) store_rows(s.d_scores[0], row / 16 * 16, narrowed);
        gemm_ab(sums, narrowed, makes_dk ? s.q[slot] : s.d_out[slot]);

        fence_proxy_async();
        barrier_sync(D_SCORES_BARRIER, CONSUMERS);
        gemm_atb(dq, s.d_scores[0].panels[0], s.k.panels[2 * consumer]);
        const int query = at.column + row, head = at.head;
        is_last = s.notes[slot].is_last;
        wgmma_wait<1>();
        pin_registers(sums), pin_registers(narrowed);
        release(s.queries[slot]);
        wgmma_wait<0>();
        pin_registers(dq);
        add_to(a.dq, query, static_cast<int>(a.dq.tokens), head, 128 * consumer, dq, a.scores.scale);
    }
    const task t = s.current;
    __syncwarp();
    release(s.keys);
    add_to_own_rows(makes_dk ? a.dk : a.dv, t, row, t.kv_head, sums,
                    makes_dk ? a.scores.scale : dropout_factor<VARIANT>(a));
    return n;
}
#endif

template <rsp_variant VARIANT> DEVICE void consume(storage &s, const parameters &p, int consumer) {
    for (unsigned tasks = 0, n = 0;; tasks++) {
        mbarrier_wait(&s.keys.full, full_parity(tasks));
        if (s.current.item.rows == 0) break;
        n = attend<VARIANT>(s, p, consumer, n);
    }
    if (!IS_WIDE) tma_wait_read();
}

template <rsp_variant VARIANT>
__global__ void __launch_bounds__(THREADS, 1) hopper_backward(const __grid_constant__ parameters p) {
    auto &s = shared_memory<storage>();
    if (threadIdx.x == 0) {
        initialize(s.keys);
        for (handover &h : s.queries) initialize(h);
        fence_proxy_async();
    }
    __syncthreads();
    /* The producer's and the consumers' registers come to 504 a thread. Each takes what keeps it from
     * spilling. */
    constexpr bool NEEDS_ALL = VARIANT == RSP_GENERAL || IS_WIDE;
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        setmaxnreg_dec<NEEDS_ALL ? 24 : 40>();
        if (threadIdx.x < 32) produce(s, p);
    } else {
        setmaxnreg_inc<NEEDS_ALL ? 240 : 232>();
        consume<VARIANT>(s, p, warpgroup - 1);
    }
}

template <rsp_variant VARIANT> cudaError_t start(const arguments *a, int sms, cudaStream_t stream) {
    parameters p = {{}, {}, {}, {}, {}, *a};
    cudaError_t error = cudaSuccess;
    rsp_map_tensor(&p.q, &a->q, QUERIES, &error);
    rsp_map_tensor(&p.k, &a->k, KEYS, &error);
    rsp_map_tensor(&p.v, &a->v, KEYS, &error);
    rsp_map_tensor(&p.d_out, &a->d_out, QUERIES, &error);
    rsp_map_tensor(&p.dq, &a->dq, DQ_BOX_ROWS, &error);
    if (error != cudaSuccess) return error;
    return launch(hopper_backward<VARIANT>, p, min(sms, count_tasks<RSP_KEYS>(*a)), THREADS, sizeof(storage),
                  stream);
}

} // namespace

const rsp_gpu_kernel THIS_INSTANCE(hopper_backward)[] = {{{{}, {KEYS, QUERIES}}, start<RSP_PLAIN>},
                                                         {{{}, {KEYS, QUERIES}}, start<RSP_GENERAL>}};
