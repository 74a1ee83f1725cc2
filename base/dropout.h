/* Which pairs dropout drops, on every device. Each query has a stream of numbers, made from the seed, its
 * head and its index, and the key's index counts along it: nothing depends on where a pair is computed. */
#ifndef RSP_BASE_DROPOUT_H
#define RSP_BASE_DROPOUT_H

#include "base/integer.h"

RSP_INLINE uint64_t rsp_dropout_stream(uint64_t seed, int64_t head, int64_t query) {
    return rsp_hash(rsp_hash(rsp_hash(0, seed), (uint64_t)head), (uint64_t)query);
}

/* MurmurHash3's finalizer. */
RSP_INLINE uint32_t rsp_scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bU;
    x = (x ^ x >> 13) * 0xc2b2ae35U;
    return x ^ x >> 16;
}

/* From the stream's two halves. The pair is dropped if this is below the threshold. */
RSP_INLINE uint32_t rsp_dropout_draw(uint32_t low, uint32_t high, uint32_t key) {
    return rsp_scramble(rsp_scramble(low + key) ^ high);
}

static inline uint32_t rsp_dropout_threshold(float probability) {
    return (uint32_t)((double)probability * 0x1p32);
}

#endif
