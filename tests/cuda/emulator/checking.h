/* The emulator's settings. It plays CUDA's runtime, NCCL and cuDNN's attention in host memory, under the
 * library's own code and kernels.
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
} checking_settings;

/* While no rank runs. Frees everything, and returns how many allocations, events and streams were still
 * alive. */
int checking_reset(checking_settings chosen);

extern _Thread_local bool checking_armed;
bool checking_has_failed_a_call(void);

/* The calling thread's calls that wait for the GPU, allocate on it, or build a kernel. And the last alone.
 */
extern _Thread_local int checking_stalls, checking_builds;

#endif
