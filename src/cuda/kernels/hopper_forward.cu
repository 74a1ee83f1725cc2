/* Forward on sm_90a. A thread block owns 128 queries, 64 for each consumer. The consumers take turns at the
 * tensor cores, so that one's softmax runs beside the other's GEMMs. */
#include "cuda/kernels/hopper.cuh"
#include "cuda/kernels/softmax.cuh"

namespace {

constexpr int QUERIES = 128;
constexpr int TURN_BARRIER = 1; /* and the next: one for each consumer */

template <rsp_variant VARIANT>
constexpr int KEYS = VARIANT == RSP_GENERAL ? (DIM == 256 ? 48 : 96) : (DIM == 256 ? 80 : 128);

struct parameters {
    CUtensorMap q, k, v;
    arguments a;
};

template <rsp_variant VARIANT> struct storage {
    shared_tile<QUERIES> q;
    shared_tile<KEYS<VARIANT>> k[SLOTS], v[SLOTS];
    task current;           /* comes with q */
    tile_note notes[SLOTS]; /* come with k */
    handover queries, keys[SLOTS], values[SLOTS];
};

/* One thread. Values follow their keys by a tile, as the consumers need them. */
template <rsp_variant VARIANT> DEVICE void produce(storage<VARIANT> &s, const parameters &p) {
    for (unsigned tasks = 0, n = 0;; tasks++, n++) {
        const task t = task_or_end<RSP_QUERIES>(p.a, atomicAdd(p.a.next_task, 1));
        auto load_keys = [&](const tile &at, unsigned count) {
            handover &h = s.keys[count % SLOTS];
            mbarrier_wait(&h.empty, empty_parity(count / SLOTS));
            s.notes[count % SLOTS] = {at, is_last(t, at)};
            mbarrier_expect(&h.full, sizeof s.k[0]);
            load(s.k[count % SLOTS], p.k, t.kv_head, at.column, h);
        };
        tile at = {};
        if (t.item.rows > 0) load_keys(at = first_tile(p.a, t), n);
        mbarrier_wait(&s.queries.empty, empty_parity(tasks));
        s.current = t;
        if (t.item.rows == 0) return mbarrier_arrive(&s.queries.full);
        mbarrier_expect(&s.queries.full, sizeof s.q);
        load(s.q, p.q, t.head, t.item.row, s.queries);
        NO_UNROLL
        for (;; n++) {
            const int column = at.column;
            const bool ends = is_last(t, at);
            if (!ends) load_keys(at = next_tile<KEYS<VARIANT>>(p.a, t, at), n + 1);
            handover &h = s.values[n % SLOTS];
            mbarrier_wait(&h.empty, empty_parity(n / SLOTS));
            mbarrier_expect(&h.full, sizeof s.v[0]);
            load(s.v[n % SLOTS], p.v, t.kv_head, column, h);
            if (ends) break;
        }
    }
}

/* `n` counts the thread block's tiles. Returns it after the task. */
template <rsp_variant VARIANT>
DEVICE unsigned attend(storage<VARIANT> &s, const arguments &a, const task &t, int consumer, unsigned n) {
    const int row = 64 * consumer + row_in_warpgroup();
    softmax<VARIANT> state;
    float x[KEYS<VARIANT> / 2];
    uint32_t weights[KEYS<VARIANT> / 4];
    tile_note note;
    pairs visible;

    auto wait_for_keys = [&](unsigned count) {
        mbarrier_wait(&s.keys[count % SLOTS].full, full_parity(count / SLOTS));
        note = s.notes[count % SLOTS];
        visible = visible_pairs(a, note.at, row);
    };
    auto add_tile = [&] {
        pin_registers(x);
        release(s.keys[n % SLOTS]);
        if (note.is_last) release(s.queries);
        state.add_tile(x, a, note.at, t.item.row + row, visible);
    };
    auto weigh_values = [&](unsigned count) {
        mbarrier_wait(&s.values[count % SLOTS].full, full_parity(count / SLOTS));
        gemm_ab(state.out, weights, s.v[count % SLOTS]);
    };
    auto finish_values = [&](unsigned count) {
        wgmma_wait<0>();
        pin_registers(state.out), pin_registers(weights);
        release(s.values[count % SLOTS]);
    };

    state.load(a, t, row);
    wait_for_keys(n);
    gemm_abt(x, s.q, 64 * consumer, s.k[n % SLOTS]);
    wgmma_wait<0>();
    add_tile();
    bool ends = note.is_last;
    to_16_bits(weights, x), state.rescale_output();
    if (!ends) wait_for_keys(n + 1);
    /* A tile's softmax runs while the tensor cores weigh the values of the tile before. Without the branch of
     * the wait for the next keys, ptxas would move the wait for those values up before the exponentials. */
    while (!ends) {
        n++;
        barrier_sync(TURN_BARRIER + consumer, CONSUMERS);
        gemm_abt(x, s.q, 64 * consumer, s.k[n % SLOTS]);
        weigh_values(n - 1);
        barrier_arrive(TURN_BARRIER + 1 - consumer, CONSUMERS);
        wgmma_wait<1>();
        add_tile();
        ends = note.is_last;
        if (!ends) wait_for_keys(n + 1);
        finish_values(n - 1);
        to_16_bits(weights, x), state.rescale_output();
    }
    weigh_values(n);
    finish_values(n);
    state.store(a, t, row);
    return n + 1;
}

template <rsp_variant VARIANT> DEVICE void consume(storage<VARIANT> &s, const arguments &a, int consumer) {
    if (consumer == 1) barrier_arrive(TURN_BARRIER, CONSUMERS);
    for (unsigned tasks = 0, n = 0;; tasks++) {
        mbarrier_wait(&s.queries.full, full_parity(tasks));
        const task t = s.current;
        if (t.item.rows == 0) return;
        n = attend(s, a, t, consumer, n);
    }
}

template <rsp_variant VARIANT>
__global__ void __launch_bounds__(THREADS, 1) hopper_forward(const __grid_constant__ parameters p) {
    auto &s = shared_memory<storage<VARIANT>>();
    if (threadIdx.x == 0) {
        initialize(s.queries);
        for (int slot = 0; slot < SLOTS; slot++) initialize(s.keys[slot]), initialize(s.values[slot]);
        fence_proxy_async();
    }
    __syncthreads();
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
        setmaxnreg_dec<40>();
        if (threadIdx.x == 0) produce(s, p);
    } else {
        setmaxnreg_inc<232>();
        consume(s, p.a, warpgroup - 1);
    }
}

template <rsp_variant VARIANT> cudaError_t start(const arguments *a, int sms, cudaStream_t stream) {
    parameters p = {{}, {}, {}, *a};
    cudaError_t error = cudaSuccess;
    rsp_map_tensor(&p.q, &a->q, QUERIES, &error);
    rsp_map_tensor(&p.k, &a->k, KEYS<VARIANT>, &error);
    rsp_map_tensor(&p.v, &a->v, KEYS<VARIANT>, &error);
    if (error != cudaSuccess) return error;
    return launch(hopper_forward<VARIANT>, p, min(sms, count_tasks<RSP_QUERIES>(*a)), THREADS,
                  sizeof(storage<VARIANT>), stream);
}

} // namespace

const rsp_gpu_kernel THIS_INSTANCE(hopper_forward)[] = {
    {{{QUERIES, KEYS<RSP_PLAIN>}, {}}, start<RSP_PLAIN>},
    {{{QUERIES, KEYS<RSP_GENERAL>}, {}}, start<RSP_GENERAL>}};
