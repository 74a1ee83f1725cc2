/* Forward on every GPU from sm_80 on. */
#include "cuda/kernels/portable.cuh"
#include "cuda/kernels/softmax.cuh"

namespace {

/* A warp has so many times 16 queries. */
constexpr int FRAGMENTS = DIM == 256 ? 1 : 2, QUERIES = WARPS * FRAGMENTS * 16;
template <rsp_variant VARIANT> constexpr int KEYS = DIM == 128 ? 32 : VARIANT == RSP_GENERAL ? 48 : 64;

template <rsp_variant VARIANT> struct storage {
    shared_tile<QUERIES> q;
    shared_tile<KEYS<VARIANT>> k, v;
    task current; /* here, since registers are short */
};

template <rsp_variant VARIANT>
__global__ void __launch_bounds__(THREADS, 2) portable_forward(const __grid_constant__ arguments a) {
    auto &s = shared_memory<storage<VARIANT>>();
    const int first_row = warp_index() * FRAGMENTS * 16, row = first_row + lane_index() / 4;
    const task &t = s.current;
    if (threadIdx.x == 0) s.current = task_of<RSP_QUERIES>(a, static_cast<int>(blockIdx.x));
    __syncthreads();
    tile next = first_tile(a, t);
    load(s.q, a.q, t.head, t.item.row);
    load(s.k, a.k, t.kv_head, next.column);
    softmax<VARIANT> states[FRAGMENTS];
    UNROLL
    for (int m = 0; m < FRAGMENTS; m++) states[m].load(a, t, row + 16 * m);

    for (bool ends = false; !ends;) {
        const tile at = next;
        float x[FRAGMENTS][KEYS<VARIANT> / 2];
        uint32_t weights[FRAGMENTS][KEYS<VARIANT> / 4];
        cp_async_wait();
        __syncthreads();
        load(s.v, a.v, t.kv_head, at.column);
        gemm_abt(x, s.q, first_row, s.k);

        cp_async_wait();
        __syncthreads();
        ends = is_last(t, at);
        if (!ends) next = next_tile<KEYS<VARIANT>>(a, t, at), load(s.k, a.k, t.kv_head, next.column);
        UNROLL
        for (int m = 0; m < FRAGMENTS; m++) {
            states[m].add_tile(x[m], a, at, t.item.row + row + 16 * m, visible_pairs(a, at, row + 16 * m));
            to_16_bits(weights[m], x[m]), states[m].rescale_output();
        }
        gemm_ab([&](int m) { return states[m].out; }, weights, s.v);
    }
    UNROLL
    for (int m = 0; m < FRAGMENTS; m++) states[m].store(a, t, row + 16 * m);
}

template <rsp_variant VARIANT> cudaError_t start(const arguments *a, int /* sms */, cudaStream_t stream) {
    return launch(portable_forward<VARIANT>, *a, count_tasks<RSP_QUERIES>(*a), THREADS,
                  sizeof(storage<VARIANT>), stream);
}

} // namespace

const rsp_gpu_kernel THIS_INSTANCE(portable_forward)[] = {
    {{{QUERIES, KEYS<RSP_PLAIN>}, {}}, start<RSP_PLAIN>},
    {{{QUERIES, KEYS<RSP_GENERAL>}, {}}, start<RSP_GENERAL>}};
