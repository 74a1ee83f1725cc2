/* Runs the watchdog's thread, which measures how much processor time the rest of the process uses. */
#include "launch/watchdog.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "os/atomic.h"
#include "os/message.h"

enum { SECONDS_TO_EXIT = 5 };

static double work_of_other_threads(void) {
    return rsp_read_clock(CLOCK_PROCESS_CPUTIME_ID) - rsp_read_clock(CLOCK_THREAD_CPUTIME_ID);
}

static bool sleep_unless_stopped(watchdog *timer) {
    double end = rsp_seconds() + WATCHDOG_INTERVAL;
    struct timespec until = {(time_t)end, (long)((end - floor(end)) * 1e9)};
    pthread_mutex_lock(&timer->lock);
    while (timer->runs && pthread_cond_timedwait(&timer->stopped, &timer->lock, &until) == 0) continue;
    bool runs = timer->runs;
    pthread_mutex_unlock(&timer->lock);
    return runs;
}

static void *watch(void *argument) {
    watchdog *timer = argument;
    double noise = fmax(1e-3, 1e-4 * timer->timeout); /* libraries' threads wake now and then */
    double seen = 0, seen_of_owner = 0, idle = 0;
    while (sleep_unless_stopped(timer)) {
        double work = work_of_other_threads(), of_owner = rsp_read_clock(timer->owner_clock);
        idle += WATCHDOG_INTERVAL;
        if (work > seen + noise || of_owner != seen_of_owner) seen = work, seen_of_owner = of_owner, idle = 0;
        timer->check(timer->context, idle >= timer->timeout);
    }
    return NULL;
}

rsp_status watchdog_start(watchdog *timer, double timeout, watchdog_check *check, void *context) {
    *timer = (watchdog){timeout, check, context, .lock = PTHREAD_MUTEX_INITIALIZER, .runs = timeout > 0};
    if (!timer->runs) return RSP_OK;
    pthread_getcpuclockid(pthread_self(), &timer->owner_clock);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&timer->stopped, &monotonic);
    pthread_condattr_destroy(&monotonic);
    int error = pthread_create(&timer->thread, NULL, watch, timer);
    if (error == 0) return RSP_OK;
    timer->runs = false;
    return RSP_FAIL(RSP_SYSTEM, "could not start the thread for --timeout: %s", strerror(error));
}

void watchdog_stop(watchdog *timer) {
    if (!timer->runs) return;
    pthread_mutex_lock(&timer->lock);
    timer->runs = false;
    pthread_cond_signal(&timer->stopped);
    pthread_mutex_unlock(&timer->lock);
    pthread_join(timer->thread, NULL);
    pthread_cond_destroy(&timer->stopped);
}

static void exit_now(int number) {
    (void)number;
    _exit(EXIT_FAILURE);
}

void watchdog_report(int rank, const char *fault, double timeout) {
    atomic_files_remove();
    signal(SIGALRM, exit_now);
    alarm(SECONDS_TO_EXIT);
    message_print("rank %d %s for %g seconds, so the job ends; --timeout sets that limit", rank, fault,
                  timeout);
}
