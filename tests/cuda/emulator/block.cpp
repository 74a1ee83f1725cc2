/* Threads as fibers. A warp's first lane, its other lanes, and TMA each have a priority, and of those that
 * can go on, the highest does. So any of them may fall as far behind as the kernel's barriers allow. */
#include "block.h"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

alignas(1024) char shared_bytes[SHARED_BYTES];
const kernel_launch *running;
unsigned thread;
std::minstd_rand randomness;

namespace {

/* swapcontext makes a system call, so it only starts a fiber. Later switches are jumps. */
using jump_target = void *[5];

struct fiber {
    jump_target start, resume;
    alignas(64) char stack[1 << 17];
};

struct warp {
    uint32_t ready;
    unsigned arrived;
    const void *instruction;
    void *operands[LANES];
};

constexpr unsigned TMA = 2 * MOST_WARPS;

fiber fibers[MOST_THREADS];
warp warps[MOST_WARPS];
jump_target launcher;
unsigned priorities[TMA + 1], turns_left, unfinished;
const char *fault;
std::string removed_file;
int removed_line;

__attribute__((noinline, no_sanitize("address"))) void jump(jump_target to) { __builtin_longjmp(to, 1); }

uint32_t lanes_of(unsigned unit) { return warps[unit / 2].ready & (unit % 2 ? ~1U : 1U); }

/* False if no thread can go on. */
bool choose_thread() {
    unsigned unit = thread / LANES * 2 + (thread % LANES > 0);
    if (!lanes_of(unit) && turns_left-- == 0) {
        std::shuffle(std::begin(priorities), std::end(priorities), randomness);
        turns_left = 16U << randomness() % 10;
    }
    for (unsigned place = 0; unit == TMA || !lanes_of(unit);) {
        if (place > TMA) return false;
        unit = priorities[place++];
        if (unit == TMA && complete_an_awaited_load()) place = 0;
    }
    thread = unit / 2 * LANES + __builtin_ctz(lanes_of(unit));
    threadIdx = blockDim.y == 1 ? dim3(thread, 0) : dim3(thread % blockDim.x, thread / blockDim.x);
    return true;
}

void run_next() { jump(choose_thread() ? fibers[thread].resume : launcher); }

void run_fiber() {
    if (!__builtin_setjmp(fibers[thread].start)) jump(launcher);
    running->run_thread(running);
    unfinished--;
    sleep();
}

__attribute__((noinline)) void make_fiber(unsigned number) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibers[number].stack, 0, sizeof fibers[number].stack}, context.uc_link = nullptr;
    makecontext(&context, run_fiber, 0);
    thread = number;
    if (!__builtin_setjmp(launcher)) setcontext(&context);
}

__attribute__((noinline)) void run_block(unsigned threads) {
    memset(shared_bytes, 0xff, running->shared_bytes);
    memset(warps, 0, sizeof warps);
    for (unsigned each = 0; each < threads; each++) {
        memcpy(fibers[each].resume, fibers[each].start, sizeof(jump_target));
        wake(each / LANES, 1U << each % LANES);
    }
    reset_barriers(), reset_copies(), reset_tensor_cores();
    unfinished = threads, thread = randomness() % threads, turns_left = 0;
    if (!__builtin_setjmp(launcher)) run_next();
    if (!fault && unfinished > 0) fault = "threads wait for ever";
    if (!fault && (has_pending_copies() || has_pending_products())) fault = "it ends with work under way";
}

} // namespace

void require(bool condition, const char *otherwise) {
    if (!condition) fault = otherwise, jump(launcher);
}

bool is_removed(site at) { return at.line == removed_line && strstr(at.file, removed_file.c_str()); }

__attribute__((noinline)) void sleep() {
    warps[thread / LANES].ready &= ~(1U << thread % LANES);
    if (!__builtin_setjmp(fibers[thread].resume)) run_next();
}

void wake(unsigned warp, uint32_t lanes) { warps[warp].ready |= lanes; }

void *const *meet_warp(const void *instruction, void *operands) {
    warp &w = warps[thread / LANES];
    require(w.arrived == 0 || w.instruction == instruction, "a warp's lanes are at different instructions");
    w.instruction = instruction, w.operands[thread % LANES] = operands;
    if (++w.arrived < LANES) return sleep(), nullptr;
    w.arrived = 0;
    return w.operands;
}

uint32_t shuffle(uint32_t value, unsigned lane) {
    struct operands {
        uint32_t given, lane, *result;
    };
    uint32_t result = 0;
    as_warp(operands{value, lane, &result}, [](auto of) {
        for (unsigned each = 0; each < LANES; each++) *of(each).result = of(of(each).lane).given;
    });
    return result;
}

} // namespace emulator

using namespace emulator;

const char *run_kernel(const kernel_launch *launch) {
    static unsigned made;
    const unsigned threads = launch->threads_across * launch->threads_down;
    if (threads > MOST_THREADS) return "it has more threads than the emulator";
    if (made == 0) std::iota(std::begin(priorities), std::end(priorities), 0);
    while (made < threads) make_fiber(made++);
    running = launch, fault = nullptr;
    gridDim = dim3(launch->blocks), blockDim = dim3(launch->threads_across, launch->threads_down);
    std::vector<unsigned> order(launch->blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), randomness);
    for (size_t i = 0; i < order.size() && !fault; i++) blockIdx = dim3(order[i], 0), run_block(threads);
    apply_additions();
    return fault;
}

void remove_synchronization(const char *file, int line) { removed_file = file, removed_line = line; }
