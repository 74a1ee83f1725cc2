/* Moving data: cp.async, TMA, matrices to and from shared memory, and additions to global memory. */
#include <algorithm>
#include <vector>

#include "block.h"

namespace emulator {
namespace {

constexpr int CHUNK = 16, BOX_ROW_BYTES = 128;

struct chunk_copy {
    void *to;
    const void *from; /* NULL for zeros */
};

struct box {
    CUtensorMap map;
    int column, head, token;
    uint32_t address;

    int bytes() const { return static_cast<int>(map.box_rows) * BOX_ROW_BYTES; }

    /* Calls `visit(offset in the box, place in the tensor or NULL, bytes there)` for each chunk. */
    template <typename Visit> void each_chunk(Visit visit) const {
        const int64_t size = map.strides[0];
        for (int offset = 0; offset < bytes(); offset += CHUNK) {
            const int64_t row = token + offset / BOX_ROW_BYTES,
                          first = column + offset % BOX_ROW_BYTES / size;
            const bool is_inside = row < map.sizes[2] && head < map.sizes[1] && first < map.sizes[0];
            visit(offset,
                  is_inside ? map.data + row * map.strides[2] + head * map.strides[1] + first * size
                            : nullptr,
                  is_inside ? std::min<int64_t>(CHUNK, (map.sizes[0] - first) * size) : 0);
        }
    }
};

struct pending_load {
    box where;
    uint64_t *barrier;
};

struct pending_reduction {
    box where;
    unsigned thread;
    bool is_committed;
    std::vector<char> source;
};

struct addition {
    float *to, value;
};

std::vector<chunk_copy> chunk_copies[MOST_THREADS];
std::vector<pending_load> loads;
std::vector<pending_reduction> reductions;
std::vector<addition> additions;

box box_at(const void *in_shared, const CUtensorMap *map, int column, int head, int token) {
    const box made = {*map, column, head, token, shared_address(in_shared)};
    require(made.address % 1024 == 0 && made.address + made.bytes() <= running->shared_bytes,
            "a box is out of place");
    require(column >= 0 && head >= 0 && token >= 0, "a box starts before its tensor");
    return made;
}

void add(float *to, float value) {
    additions.push_back({to, value});
    if (additions.size() == 1 << 20) apply_additions();
}

} // namespace

/* In runs that come in a random order, as those of thread blocks would. */
void apply_additions() {
    constexpr size_t RUN = 1024;
    std::vector<size_t> starts;
    for (size_t start = 0; start < additions.size(); start += RUN) starts.push_back(start);
    std::shuffle(starts.begin(), starts.end(), randomness);
    for (size_t start : starts)
        for (size_t i = start; i < std::min(start + RUN, additions.size()); i++)
            *additions[i].to += additions[i].value;
    additions.clear();
}

void reset_copies() {
    for (auto &own : chunk_copies) own.clear();
    loads.clear(), reductions.clear();
}

bool has_pending_copies() {
    return !loads.empty() || !reductions.empty() ||
           std::any_of(std::begin(chunk_copies), std::end(chunk_copies),
                       [](auto &own) { return !own.empty(); });
}

bool complete_an_awaited_load() {
    auto found =
        std::find_if(loads.begin(), loads.end(), [](auto &load) { return is_awaited(load.barrier); });
    if (found == loads.end()) return false;
    const pending_load load = *found;
    loads.erase(found);
    load.where.each_chunk([&](int offset, const char *from, int64_t bytes) {
        void *to = memset(swizzled(load.where.address + offset), 0, CHUNK);
        if (from) memcpy(to, from, bytes);
    });
    complete_bytes(load.barrier, load.where.bytes());
    return true;
}

void load_matrices(uint32_t *m, const void *row, bool transposed) {
    struct operands {
        uint32_t *m;
        const uint16_t *row;
    };
    require(shared_address(row) % CHUNK == 0 && shared_address(row) < running->shared_bytes,
            "ldmatrix is out of place");
    as_warp(operands{m, static_cast<const uint16_t *>(row)}, [=](auto of) {
        for (unsigned lane = 0; lane < LANES; lane++) {
            for (unsigned i = 0, r = lane / 4, c = lane % 4 * 2; i < 4; i++) {
                const uint32_t low = transposed ? of(8 * i + c).row[r] : of(8 * i + r).row[c];
                const uint32_t high = transposed ? of(8 * i + c + 1).row[r] : of(8 * i + r).row[c + 1];
                of(lane).m[i] = low | high << 16;
            }
        }
    });
}

} // namespace emulator

using namespace emulator;

void red_add(float *to, float a, float b) {
    require(reinterpret_cast<uintptr_t>(to) % 8 == 0, "an addition is not aligned");
    add(to, a), add(to + 1, b);
}

void cp_async(void *to, const void *from, bool valid) {
    require((shared_address(to) | reinterpret_cast<uintptr_t>(from)) % CHUNK == 0 &&
                shared_address(to) < running->shared_bytes,
            "cp.async is out of place");
    chunk_copies[thread].push_back({memset(to, 0xff, CHUNK), valid ? from : nullptr});
}

void cp_async_wait(site at) {
    if (is_removed(at)) return;
    for (chunk_copy copy : chunk_copies[thread])
        copy.from ? memcpy(copy.to, copy.from, CHUNK) : memset(copy.to, 0, CHUNK);
    chunk_copies[thread].clear();
}

void st_shared(float *to, float value) { *to = value, note_unfenced_store(); }

void stmatrix(void *row, const uint32_t *m) {
    struct operands {
        uint32_t *row;
        const uint32_t *m;
    };
    note_unfenced_store();
    as_warp(operands{static_cast<uint32_t *>(row), m}, [](auto of) {
        for (unsigned lane = 0; lane < LANES; lane++)
            for (unsigned i = 0; i < 4; i++) of(8 * i + lane / 4).row[lane % 4] = of(lane).m[i];
    });
}

void tma_load(void *to, const CUtensorMap *map, int column, int head, int token, uint64_t *barrier) {
    loads.push_back({box_at(to, map, column, head, token), barrier});
    memset(to, 0xff, loads.back().where.bytes());
}

void tma_reduce_add(const CUtensorMap *map, int column, int head, int token, const void *from) {
    const box where = box_at(from, map, column, head, token);
    const char *source = static_cast<const char *>(from);
    reductions.push_back({where, thread, false, {source, source + where.bytes()}});
}

void tma_commit(site at) {
    for (pending_reduction &r : reductions) r.is_committed |= r.thread == thread && !is_removed(at);
}

void tma_wait_read(site at) {
    auto is_due = [=](const pending_reduction &r) {
        return r.thread == thread && r.is_committed && !is_removed(at);
    };
    for (const pending_reduction &r : reductions) {
        if (!is_due(r)) continue;
        require(memcmp(r.source.data(), shared_bytes + r.where.address, r.source.size()) == 0,
                "TMA's source changes while it reads");
        r.where.each_chunk([&](int offset, char *to, int64_t bytes) {
            const auto *values = reinterpret_cast<const float *>(swizzled(r.where.address + offset));
            for (int i = 0; i < bytes / 4; i++) add(reinterpret_cast<float *>(to) + i, values[i]);
        });
    }
    reductions.erase(std::remove_if(reductions.begin(), reductions.end(), is_due), reductions.end());
}
