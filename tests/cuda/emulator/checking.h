/* The emulator's settings. It plays CUDA's runtime, NCCL, cuBLASLt and cuDNN's attention in host memory,
 * under our own code and kernels.
 *
 * A stream runs work only when something waits for it, so as late as events allow. Memory is NaN before it is
 * written and after it is freed. NCCL runs one group at a time, and moves a message only while both sides are
 * in its group. */
#ifndef TESTS_CHECKING_H
#define TESTS_CHECKING_H

#include "emulator/launch.h"

enum { EMULATED_SMS = 12 };

/* Who waits for whom. */
typedef enum wait_role {
    NO_WAIT,
    KERNELS_FOR_TRANSFERS,
    TRANSFERS_FOR_KERNELS,
    TRANSFERS_FOR_ANOTHER_RANKS_KERNELS,
    TRANSFERS_FOR_ANOTHER_RANKS_TRANSFERS,
    WAIT_ROLES,
} wait_role;

typedef struct checking_settings {
    int capability;       /* 0 leaves it to RINGSPAN_EMULATED_GPU */
    int sms;              /* 0 for EMULATED_SMS */
    bool eager_transfers; /* second streams run as early as events allow instead, which overwrites buffers
                             early */
    bool non_blocking;    /* NCCL puts a group on its stream only after it has been asked twice */
    wait_role dropped;    /* such waits are ignored */
    bool wrong_window;    /* attention sees a key too few */
    int failing_site; /* from 1: an armed thread's first call from this place fails. Places count as they are
                         met. */
    void (*on_launch)(kernel_launch *launch); /* on the thread that queues it */
    int dropped_kind;                         /* waits of this kind are ignored too */
    int64_t most_bytes;                       /* that can be allocated on all GPUs, if not 0 */
    int stuck_joins;                /* ncclCommInitRank never returns; at 2, it fails on GPU 1 instead */
    int failing_gemm, hanging_gemm; /* on GPU 1, by its number from 1 */
    bool is_one_process_of_many;    /* NCCL's messages are then files */
} checking_settings;

/* A wait's kind has three digits: 1 if it is for another thread's stream, the waiting stream's number in its
 * thread, and the other's. */
enum { WAIT_KINDS = 200 };

typedef struct checking_counts {
    int64_t host_waits;        /* for work that is new since the last one */
    int64_t allocated, pinned; /* bytes, without regard to what is freed */
    bool waits[WAIT_KINDS];
} checking_counts;
extern checking_counts checking_counted;

/* While no rank runs. Frees everything, and returns how many allocations, events and streams were still
 * alive. */
int checking_reset(checking_settings chosen);

extern _Thread_local bool checking_armed;
bool checking_has_failed_a_call(void);

/* The calling thread's calls that wait for the GPU, allocate on it, or build a kernel. And the last alone.
 */
extern _Thread_local int checking_stalls, checking_builds;

#endif
