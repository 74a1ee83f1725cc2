/* Named barriers, mbarriers, and the rule that stores for wgmma and TMA are fenced before a barrier. */
#include "block.h"

namespace emulator {
namespace {

struct named_barrier {
    uint32_t arrived, waiting; /* warps */
};

struct mbarrier {
    int64_t is_new : 1, parity : 1, count : 15, pending : 15, bytes : 32;
};

named_barrier named[16];
const uint64_t *awaited[MOST_THREADS];
bool has_unfenced_stores[MOST_THREADS];

/* Returns with the warp's lanes awake, or asleep until the barrier ends. */
void arrive_at(int id, int threads, bool waits) {
    static const char instruction = 0;
    require(!has_unfenced_stores[thread], "a store reaches a barrier without fence.proxy.async");
    if (!meet_warp(&instruction, nullptr)) return;
    named_barrier &b = named[id];
    const uint32_t own = 1U << thread / LANES;
    require(!(b.arrived & own), "a warp arrives twice at one barrier");
    b.arrived |= own, b.waiting |= waits ? own : 0;
    if (!waits) wake(thread / LANES, ~0U);
    if (__builtin_popcount(b.arrived) * static_cast<int>(LANES) < threads) return waits ? sleep() : void();
    for (unsigned warp = 0; warp < MOST_WARPS; warp++)
        if (b.waiting >> warp & 1) wake(warp, ~0U);
    b = {};
}

/* Shared memory starts with every bit set. */
mbarrier &state_of(uint64_t *barrier) {
    mbarrier &b = *reinterpret_cast<mbarrier *>(barrier);
    require(!b.is_new, "an mbarrier is used before it is made");
    return b;
}

void account(uint64_t *barrier, int arrivals, int bytes) {
    mbarrier &b = state_of(barrier);
    require(b.pending >= arrivals, "an mbarrier gets too many arrivals");
    b.pending -= arrivals, b.bytes += bytes;
    if (b.pending > 0 || static_cast<int64_t>(b.bytes) != 0) return;
    b.pending = b.count, b.parity = ~b.parity;
    for (unsigned each = 0; each < MOST_THREADS; each++)
        if (awaited[each] == barrier) awaited[each] = nullptr, wake(each / LANES, 1U << each % LANES);
}

} // namespace

void reset_barriers() {
    memset(named, 0, sizeof named);
    memset(awaited, 0, sizeof awaited);
    memset(has_unfenced_stores, 0, sizeof has_unfenced_stores);
}

bool is_awaited(const uint64_t *barrier) {
    for (const uint64_t *each : awaited)
        if (each == barrier) return true;
    return false;
}

void complete_bytes(uint64_t *barrier, int bytes) { account(barrier, 0, -bytes); }
void note_unfenced_store() { has_unfenced_stores[thread] = true; }

} // namespace emulator

using namespace emulator;

void barrier_sync(int id, int threads, site at) {
    if (!is_removed(at)) arrive_at(id, threads, true);
}

void barrier_arrive(int id, int threads, site at) {
    if (!is_removed(at)) arrive_at(id, threads, false);
}

void __syncthreads(site at) { barrier_sync(0, static_cast<int>(blockDim.x * blockDim.y), at); }

void __syncwarp(site at) {
    if (!is_removed(at)) as_warp(0, [](auto /* of */) {});
}

void fence_proxy_async(site at) {
    if (!is_removed(at)) has_unfenced_stores[thread] = false;
}

void mbarrier_init(uint64_t *barrier, int count) {
    require(running->capability == 90, "a kernel for Hopper runs on another GPU");
    *reinterpret_cast<mbarrier *>(barrier) = {0, 0, count, count, 0};
    note_unfenced_store();
}

void mbarrier_arrive(uint64_t *barrier, site at) { mbarrier_expect(barrier, 0, at); }

void mbarrier_expect(uint64_t *barrier, int bytes, site at) {
    if (!is_removed(at)) account(barrier, 1, bytes);
}

void mbarrier_wait(uint64_t *barrier, unsigned parity, site at) {
    while (!is_removed(at) && static_cast<unsigned>(state_of(barrier).parity & 1) == parity)
        awaited[thread] = barrier, emulator::sleep();
}
