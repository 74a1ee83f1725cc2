/* Declares the watchdog, a thread that checks on a job ten times a second. A rank that computes, however
 * slowly, uses the processor, and one that is blocked in the system does not. That tells slowness from a
 * fault. */
#ifndef APP_LAUNCH_WATCHDOG_H
#define APP_LAUNCH_WATCHDOG_H

#include <pthread.h>

#include "base/status.h"

/* Time is counted in checks and not by the clock, so that a job which is suspended as a whole resumes
 * unharmed. */
#define WATCHDOG_INTERVAL 0.1

/* `is_blocked` means that for the whole timeout the process has used almost no CPU time, and the thread that
 * started the watchdog has not woken, as it would for each block from a slow disk or pipe. */
typedef void watchdog_check(void *context, bool is_blocked);

typedef struct watchdog {
    double timeout;
    watchdog_check *check;
    void *context;
    clockid_t owner_clock;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    bool runs;
} watchdog;

/* With a timeout of 0, none is started. */
rsp_status watchdog_start(watchdog *timer, double timeout, watchdog_check *check, void *context);
void watchdog_stop(watchdog *timer);

/* Prints why the job must end, which the caller then does. If that blocks too, the process dies in a few
 * seconds anyway. */
void watchdog_report(int rank, const char *fault, double timeout);

#define WATCHDOG_BLOCKED "has been blocked, perhaps by a disk or a pipe,"

#endif
