/* mma and wgmma, a warp's 16 rows at a time. Each sums its 16 terms before it adds them, so a key's column
 * matters to the last bit, as it does on a GPU. */
#include <deque>

#include "block.h"

namespace emulator {
namespace {

constexpr int ROWS = 16, DEPTH = 16, MOST_COLUMNS = 128;

/* An operand of so many rows or columns, each with its terms. */
template <int COUNT> struct operand { uint16_t terms[COUNT][DEPTH]; };

struct pending_product {
    product first_lane;
    float *d[LANES];
    const uint32_t *a_registers[LANES];
    operand<ROWS> a; /* both as they were when it was queued */
    operand<MOST_COLUMNS> b;
    unsigned group;
};

struct tensor_core {
    std::deque<pending_product> pending;
    unsigned committed; /* so many groups */
    bool is_fenced;
};

tensor_core cores[MOST_WARPS];

/* `registers_of(lane)` gives four matrices of 8 by 8: top left, bottom left, top right, bottom right. */
template <typename Registers> void read_registers(operand<ROWS> &a, Registers registers_of) {
    for (unsigned lane = 0; lane < LANES; lane++)
        for (unsigned i = 0; i < 4; i++)
            memcpy(&a.terms[i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2], registers_of(lane) + i, 4);
}

/* From row `first` on. Not transposed, a row's terms lie side by side. Transposed, a term's 64 rows do, in
 * each panel. */
void read_shared(uint16_t (*terms)[DEPTH], uint64_t descriptor, bool is_transposed, unsigned first,
                 unsigned count) {
    require(descriptor >> 46 == 1 << 16, "a descriptor has another swizzle than 128 bytes");
    const uint32_t start = (descriptor & 0x3fff) << 4, panel = (descriptor >> 16 & 0x3fff) << 4;
    const uint32_t eight_rows = (descriptor >> 32 & 0x3fff) << 4;
    for (unsigned i = 0; i < count && !is_transposed; i++)
        for (unsigned k = 0, row = first + i; k < DEPTH; k += 8)
            memcpy(&terms[i][k], swizzled(start + row / 8 * eight_rows + row % 8 * 128 + 2 * k), 16);
    for (unsigned i = 0; i < count && is_transposed; i += 8) {
        for (unsigned k = 0, row = first + i; k < DEPTH; k++) {
            const char *chunk =
                swizzled(start + row / 64 * panel + k / 8 * eight_rows + k % 8 * 128 + row % 64 * 2);
            for (size_t j = 0; j < 8; j++) memcpy(&terms[i + j][k], chunk + 2 * j, 2);
        }
    }
}

void read_operands(const pending_product &p, operand<ROWS> &a, operand<MOST_COLUMNS> &b) {
    const product &given = p.first_lane;
    if (given.a_registers)
        read_registers(a, [&](unsigned lane) { return p.a_registers[lane]; });
    else
        read_shared(a.terms, given.a, given.a_is_transposed, thread / LANES % 4 * ROWS, ROWS);
    read_shared(b.terms, given.b, given.b_is_transposed, 0, given.columns);
}

void widen(float (&to)[DEPTH], const uint16_t (&from)[DEPTH], rsp_type type) {
    if (type == RSP_F16)
        for (int k = 0; k < DEPTH; k++) to[k] = rsp_from_f16(from[k]);
    else
        for (int k = 0; k < DEPTH; k++) to[k] = rsp_from_bf16(from[k]);
}

/* Small problems are mostly padding, so a column of zeros is passed over, unless it meets a NaN or an
 * infinity. */
void multiply(rsp_type type, float *const *d, const operand<ROWS> &a, const uint16_t (*b)[DEPTH],
              unsigned columns, bool adds) {
    using eight = float __attribute__((vector_size(32)));
    static const uint16_t zeros[DEPTH] = {};
    float rows[ROWS][DEPTH];
    eight left[DEPTH][2];
    for (int row = 0; row < ROWS; row++) widen(rows[row], a.terms[row], type);
    int infinite = 0;
    for (const auto &row : rows)
        for (float x : row) infinite |= x * 0 != 0;
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < DEPTH; k++) left[k][row / 8][row % 8] = rows[row][k];
    for (unsigned lane = 0; lane < LANES && !adds; lane++) memset(d[lane], 0, columns / 2 * sizeof **d);
    for (unsigned column = 0; column < columns; column++) {
        if (!infinite && memcmp(b[column], zeros, sizeof zeros) == 0) continue;
        float right[DEPTH];
        widen(right, b[column], type);
        eight top = {}, bottom = {};
        for (int k = 0; k < DEPTH; k++) top += left[k][0] * right[k], bottom += left[k][1] * right[k];
        for (unsigned row = 0; row < 8; row++) {
            float *to = &d[row * 4 + column % 8 / 2][column / 8 * 4 + column % 2];
            to[0] += top[row], to[2] += bottom[row];
        }
    }
}

void complete(const pending_product &p) {
    const product &given = p.first_lane;
    operand<ROWS> a;
    operand<MOST_COLUMNS> b;
    read_operands(p, a, b);
    require(memcmp(&a, &p.a, sizeof a) == 0 && memcmp(&b, &p.b, given.columns * sizeof *b.terms) == 0,
            "an operand of wgmma changes while it is read");
    multiply(given.type, p.d, a, b.terms, given.columns, given.adds);
}

} // namespace

void reset_tensor_cores() {
    for (tensor_core &core : cores) core.pending.clear(), core.committed = 0, core.is_fenced = false;
}

bool has_pending_products() {
    for (const tensor_core &core : cores)
        if (!core.pending.empty()) return true;
    return false;
}

void multiply_in_warp(rsp_type type, float *d, const uint32_t *a, uint32_t b0, uint32_t b1) {
    struct operands {
        float *d;
        const uint32_t *a;
        uint32_t b[2];
    };
    as_warp(operands{d, a, {b0, b1}}, [=](auto of) {
        operand<ROWS> left;
        operand<8> right;
        float *sums[LANES];
        read_registers(left, [&](unsigned lane) { return of(lane).a; });
        for (size_t lane = 0; lane < LANES; lane++) {
            for (size_t i = 0; i < 2; i++)
                memcpy(&right.terms[lane / 4][8 * i + lane % 4 * 2], &of(lane).b[i], 4);
            sums[lane] = of(lane).d;
        }
        multiply(type, sums, left, right.terms, 8, true);
    });
}

void queue_product(const product &own) {
    if (!own.adds) memset(own.d, 0xff, own.columns / 2 * sizeof *own.d);
    as_warp(own, [](auto of) {
        tensor_core &core = cores[thread / LANES];
        require(core.is_fenced, "a group of wgmma starts without wgmma.fence");
        pending_product &p = core.pending.emplace_back();
        p.first_lane = of(0), p.group = core.committed;
        for (unsigned lane = 0; lane < LANES; lane++)
            p.d[lane] = of(lane).d, p.a_registers[lane] = of(lane).a_registers;
        read_operands(p, p.a, p.b);
    });
}

void wait_for_products(unsigned pending, site at) {
    if (is_removed(at)) return;
    as_warp(0, [=](auto /* of */) {
        tensor_core &core = cores[thread / LANES];
        for (; !core.pending.empty() && core.pending.front().group + pending < core.committed;
             core.pending.pop_front())
            complete(core.pending.front());
    });
}

} // namespace emulator

using namespace emulator;

void wgmma_fence(site at) {
    if (!is_removed(at)) as_warp(0, [](auto /* of */) { cores[thread / LANES].is_fenced = true; });
}

void wgmma_commit(site at) {
    if (!is_removed(at))
        as_warp(0, [](auto /* of */) {
            cores[thread / LANES].committed++, cores[thread / LANES].is_fenced = false;
        });
}
