/* The sizes past which planning is refused, before it takes minutes or gigabytes. docs/planning.md states
 * them. */
#ifndef RSP_PLAN_LIMITS_H
#define RSP_PLAN_LIMITS_H

#include <stdint.h>

/* So that every count of pairs fits 63 bits. */
#define RSP_MAX_TOKENS ((int64_t)1 << 31)

enum {
    RSP_MAX_DEGREE = 1 << 14,
    RSP_MAX_SLICES = 1 << 22,
    RSP_MAX_RUNS = 1 << 22,
    RSP_MAX_MESSAGES = 1 << 19,     /* a rank's peers times the rounds in which it fetches from each */
    RSP_MAX_SLICE_OWNERS = 1 << 28, /* the slices times the shards that each one's keys span */
    RSP_MAX_MASK_WORDS = 1 << 29,   /* of the tiles that a predicate leaves partial */
};

/* A predicate is asked about every pair of its base mask. */
#define RSP_MAX_FILTERED_PAIRS ((int64_t)1 << 42)

/* Where work is the product of two sizes, the most that the product may be. */
#define RSP_MAX_WORK ((int64_t)1 << 31)

#endif
