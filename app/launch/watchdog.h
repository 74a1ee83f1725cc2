/* A thread that looks after a job ten times a second. A rank that computes, however slowly, uses the
 * processor, and one that is blocked in the system does not: that tells a slow step from a fault. */
#ifndef APP_LAUNCH_WATCHDOG_H
#define APP_LAUNCH_WATCHDOG_H

#include <pthread.h>

#include "base/status.h"

/* Time is counted in looks, so that a job which is suspended as a whole goes on unharmed. */
#define WATCHDOG_INTERVAL 0.1

/* `is_blocked`: for the whole timeout, the process has done next to nothing, and the thread that
 * started the watchdog has not even woken, as it does for each piece from a slow disk or pipe. */
typedef void watchdog_look(void *context, bool is_blocked);

typedef struct watchdog {
    double timeout;
    watchdog_look *look;
    void *context;
    clockid_t owner_clock;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    bool runs;
} watchdog;

/* With a timeout of 0, none is started. */
rsp_status watchdog_start(watchdog *dog, double timeout, watchdog_look *look, void *context);
void watchdog_stop(watchdog *dog);

/* Tells why the job must end, which the caller then sees to. Should that block too, the process dies in a few
 * seconds all the same. */
void watchdog_bark(int rank, const char *fault, double timeout);

#define WATCHDOG_BLOCKED "has been blocked, perhaps by a disk or a pipe,"

#endif
