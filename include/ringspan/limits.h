/* The sizes past which the library refuses at once, before a job takes minutes or gigabytes. */
#ifndef RINGSPAN_LIMITS_H
#define RINGSPAN_LIMITS_H

#include <stdint.h>

/* So that every count of pairs fits 63 bits. */
#define RSP_MAX_TOKENS ((int64_t)1 << 31)

enum {
    RSP_MAX_THREADS = 1024,      /* of one rank */
    RSP_MAX_THREAD_RANKS = 1024, /* under rsp_run_threads */
    RSP_MAX_DEGREE = 1 << 14,
    RSP_MAX_SLICES = 1 << 22,
    RSP_MAX_RUNS = 1 << 22,
    RSP_MAX_MESSAGES = 1 << 19,            /* a rank's peers times the chunks that it fetches from each */
    RSP_MAX_SLICE_OWNERS = 1 << 28,        /* the slices times the shards that each one's keys span */
    RSP_MAX_MASK_WORDS = 1 << 29,          /* of the tiles that a predicate leaves partial */
    RSP_MAX_SIMULATED_TRANSFERS = 1 << 24, /* the sends and receives of all ranks */
};

/* A predicate is asked about every pair of its base mask. */
#define RSP_MAX_FILTERED_PAIRS ((int64_t)1 << 42)

/* Where work is the product of two sizes, the most that the product may be. */
#define RSP_MAX_WORK ((int64_t)1 << 31)

/* Under RSP_LAYOUT_ZIGZAG_DOCUMENTS each document has two runs a rank, and each run sees all the others. */
static inline int64_t rsp_max_zigzag_documents(int64_t degree) {
    int64_t by_runs = RSP_MAX_RUNS / 2 / degree, by_work = RSP_MAX_WORK / degree / degree;
    return by_runs < by_work ? by_runs : by_work;
}

#endif
