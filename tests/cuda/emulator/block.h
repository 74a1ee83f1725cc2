/* The thread block that is running: what the emulator's C++ files share. */
#ifndef TESTS_EMULATOR_BLOCK_H
#define TESTS_EMULATOR_BLOCK_H

#include <random>

#include "emulated_ptx.h"

namespace emulator {

constexpr unsigned LANES = 32, MOST_WARPS = 12, MOST_THREADS = LANES * MOST_WARPS, SHARED_BYTES = 227 << 10;

extern const kernel_launch *running;
extern unsigned thread; /* the current one's number in its block */
extern std::minstd_rand randomness;

/* Ends the launch, unless the condition holds. */
void require(bool condition, const char *otherwise);
bool is_removed(site at);

/* The current thread goes on only once it has been woken. */
void sleep();
void wake(unsigned warp, uint32_t lanes);

/* An instruction that a warp's lanes carry out together. Each lane gives its operands. All but the last to
 * come get NULL, once they are woken. The last gets everyone's, and must wake them. */
void *const *meet_warp(const void *instruction, void *operands);

template <typename Operands, typename Work> void as_warp(Operands own, Work work) {
    static const char instruction = 0;
    void *const *all = meet_warp(&instruction, &own);
    if (!all) return;
    work([all](unsigned lane) -> Operands & { return *static_cast<Operands *>(all[lane]); });
    wake(thread / LANES, ~0U);
}

/* Where the 128-byte swizzle puts an address of shared memory. */
inline char *swizzled(uint32_t address) {
    require(address < running->shared_bytes, "an access beyond the shared memory");
    return shared_bytes + (address ^ (address >> 7 & 7) << 4);
}

/* barriers.cpp */
void reset_barriers();
bool is_awaited(const uint64_t *barrier);
void complete_bytes(uint64_t *barrier, int bytes);
void note_unfenced_store();

/* copies.cpp */
void reset_copies();
bool complete_an_awaited_load();
bool has_pending_copies();
void apply_additions();

/* tensor_cores.cpp */
void reset_tensor_cores();
bool has_pending_products();

} // namespace emulator

#endif
