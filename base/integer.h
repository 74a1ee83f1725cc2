/* Arithmetic on counts, and a hash for comparing inputs between ranks. */
#ifndef RSP_BASE_INTEGER_H
#define RSP_BASE_INTEGER_H

#include <stdint.h>
#include <string.h>

/* A function that both the C compiler and nvcc build. */
#ifdef __CUDACC__
#define RSP_INLINE static inline __host__ __device__
#else
#define RSP_INLINE static inline
#endif

static inline int64_t rsp_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t rsp_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t rsp_clamp(int64_t x, int64_t low, int64_t high) {
    return rsp_min(rsp_max(x, low), high);
}
static inline int64_t rsp_divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t rsp_round_up(int64_t a, int64_t b) { return rsp_divide_up(a, b) * b; }

/* Where part `part` starts when `total` is cut into `parts` that differ by at most one. */
static inline int64_t rsp_cut(int64_t total, int64_t parts, int64_t part) {
    return total / parts * part + total % parts * part / parts;
}

/* Folds a value into a hash with SplitMix64's finalizer. */
RSP_INLINE uint64_t rsp_hash(uint64_t hash, uint64_t value) {
    uint64_t x = (hash ^ value) + 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

static inline uint64_t rsp_hash_bytes(uint64_t hash, const void *data, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 8) {
        uint64_t word = 0;
        memcpy(&word, (const char *)data + at, (size_t)rsp_min(8, bytes - at));
        hash = rsp_hash(hash, word);
    }
    return rsp_hash(hash, (uint64_t)bytes);
}

#endif
