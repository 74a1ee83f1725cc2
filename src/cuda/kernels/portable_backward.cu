/* Backward on every GPU from sm_80 on. Some thread blocks own keys and make dK and dV, and the others own
 * queries and make dQ, so each tile is computed twice. In return, where tasks keep groups of heads whole, no
 * two thread blocks add to one number, and the result repeats bit for bit. */
#include "cuda/kernels/gradients.cuh"
#include "cuda/kernels/portable.cuh"

namespace {

constexpr int ROWS = WARPS * 16;
template <rsp_variant VARIANT>
constexpr int TILE_COLUMNS = DIM == 256                             ? 32
                             : DIM == 128 && VARIANT == RSP_GENERAL ? 48
                                                                    : 64;

/* At 256, dK and dV together do not fit the registers, and each has thread blocks of its own. */
constexpr int KEY_ROLES = DIM == 256 ? 2 : 1;
enum gradients { DQ = 1, DK = 2, DV = 4 };

/* Scores come from the first of each two, and their gradients from the second: q and d_out, or k and v. */
template <int COLUMNS> struct storage {
    shared_tile<ROWS> own_x, own_dx;
    shared_tile<COLUMNS> other_x, other_dx;
    column_statistics<COLUMNS> statistics;
};

template <rsp_variant VARIANT, int MAKES> DEVICE void attend(const arguments &a, int number) {
    constexpr bool OWNS_KEYS = MAKES != DQ;
    constexpr rsp_side OWN = OWNS_KEYS ? RSP_KEYS : RSP_QUERIES;
    constexpr int COLUMNS = TILE_COLUMNS<VARIANT>;
    auto &s = shared_memory<storage<COLUMNS>>();
    const int first_row = warp_index() * 16, row = first_row + lane_index() / 4;
    const task t = task_of<OWN>(a, number);
    const int own_head = OWNS_KEYS ? t.kv_head : t.head;
    auto load_other_dx = [&](const tile &at) {
        load(s.other_dx, OWNS_KEYS ? a.d_out : a.v, OWNS_KEYS ? at.head : t.kv_head, at.column);
    };

    tile next = first_tile(a, t);
    load(s.own_x, OWNS_KEYS ? a.k : a.q, own_head, t.item.row);
    load(s.own_dx, OWNS_KEYS ? a.v : a.d_out, own_head, t.item.row);
    load_other_dx(next);
    row_statistics own_statistics = {};
    if (!OWNS_KEYS)
        own_statistics = {
            {statistics_of(a, t.item.row + row, t.head), statistics_of(a, t.item.row + row + 8, t.head)}};
    float d_own[DIM / 2] = {}, dv[DIM / 2] = {};

    for (bool ends = false; !ends;) {
        const tile at = next;
        float x[1][COLUMNS / 2], dx[1][COLUMNS / 2] = {};
        uint32_t narrowed[1][COLUMNS / 4];
        cp_async_wait();
        __syncthreads();
        load(s.other_x, OWNS_KEYS ? a.q : a.k, OWNS_KEYS ? at.head : t.kv_head, at.column);
        const int column = static_cast<int>(threadIdx.x % COLUMNS);
        const float2 statistics = OWNS_KEYS ? statistics_of(a, at.column + column, at.head) : float2{};
        if (MAKES != DV) gemm_abt(dx, s.own_dx, first_row, s.other_dx);
        if (OWNS_KEYS && threadIdx.x < COLUMNS) s.statistics.set(column, statistics);

        cp_async_wait();
        __syncthreads();
        ends = is_last(t, at);
        if (!ends) next = next_tile<COLUMNS>(a, t, at);
        if (!(MAKES & DV) && !ends) load_other_dx(next);
        gemm_abt(x, s.own_x, first_row, s.other_x);
        if constexpr (OWNS_KEYS)
            differentiate<VARIANT, OWN>(x[0], dx[0], a, at, t.item.row + row, visible_pairs(a, at, row),
                                        s.statistics);
        else
            differentiate<VARIANT, OWN>(x[0], dx[0], a, at, t.item.row + row, visible_pairs(a, at, row),
                                        own_statistics);
        if (MAKES & DV) {
            to_16_bits(narrowed[0], x[0]);
            gemm_ab([&](int) { return dv; }, narrowed, s.other_dx);
            __syncthreads();
            if (!ends) load_other_dx(next);
        }
        to_16_bits(narrowed[0], dx[0]);
        if (MAKES != DV) gemm_ab([&](int) { return d_own; }, narrowed, s.other_x);
    }
    if (MAKES != DV) add_to_own_rows(OWNS_KEYS ? a.dk : a.dq, t, row, own_head, d_own, a.scores.scale);
    if (MAKES & DV) add_to_own_rows(a.dv, t, row, own_head, dv, dropout_factor<VARIANT>(a));
}

template <rsp_variant VARIANT>
__global__ void __launch_bounds__(THREADS, 2) portable_backward(const __grid_constant__ arguments a) {
    const int number = static_cast<int>(blockIdx.x), key_blocks = KEY_ROLES * count_tasks<RSP_KEYS>(a);
    if (number >= key_blocks)
        attend<VARIANT, DQ>(a, number - key_blocks);
    else if constexpr (KEY_ROLES == 1)
        attend<VARIANT, DK | DV>(a, number);
    else if (number % 2 == 0)
        attend<VARIANT, DK>(a, number / 2);
    else
        attend<VARIANT, DV>(a, number / 2);
}

template <rsp_variant VARIANT> cudaError_t start(const arguments *a, int /* sms */, cudaStream_t stream) {
    const int blocks = KEY_ROLES * count_tasks<RSP_KEYS>(*a) + count_tasks<RSP_QUERIES>(*a);
    return launch(portable_backward<VARIANT>, *a, blocks, THREADS, sizeof(storage<TILE_COLUMNS<VARIANT>>),
                  stream);
}

template <rsp_variant VARIANT> constexpr rsp_tile_shape SHAPE = {ROWS, TILE_COLUMNS<VARIANT>};

} // namespace

const rsp_gpu_kernel THIS_INSTANCE(portable_backward)[] = {
    {{SHAPE<RSP_PLAIN>, SHAPE<RSP_PLAIN>}, start<RSP_PLAIN>},
    {{SHAPE<RSP_GENERAL>, SHAPE<RSP_GENERAL>}, start<RSP_GENERAL>}};
