#include "launch/watchdog.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "io/draft.h"
#include "io/message.h"

enum { SECONDS_TO_EXIT = 5 };

static double work_of_other_threads(void) {
    return rsp_read_clock(CLOCK_PROCESS_CPUTIME_ID) - rsp_read_clock(CLOCK_THREAD_CPUTIME_ID);
}

static bool sleep_unless_stopped(watchdog *dog) {
    double end = rsp_seconds() + WATCHDOG_INTERVAL;
    struct timespec until = {(time_t)end, (long)((end - floor(end)) * 1e9)};
    pthread_mutex_lock(&dog->lock);
    while (dog->runs && pthread_cond_timedwait(&dog->stopped, &dog->lock, &until) == 0) continue;
    bool runs = dog->runs;
    pthread_mutex_unlock(&dog->lock);
    return runs;
}

static void *watch(void *argument) {
    watchdog *dog = argument;
    double noise = fmax(1e-3, 1e-4 * dog->timeout); /* libraries' threads wake now and then */
    double seen = 0, seen_of_owner = 0, idle = 0;
    while (sleep_unless_stopped(dog)) {
        double work = work_of_other_threads(), of_owner = rsp_read_clock(dog->owner_clock);
        idle += WATCHDOG_INTERVAL;
        if (work > seen + noise || of_owner != seen_of_owner) seen = work, seen_of_owner = of_owner, idle = 0;
        dog->look(dog->context, idle >= dog->timeout);
    }
    return NULL;
}

rsp_status watchdog_start(watchdog *dog, double timeout, watchdog_look *look, void *context) {
    *dog = (watchdog){timeout, look, context, .lock = PTHREAD_MUTEX_INITIALIZER, .runs = timeout > 0};
    if (!dog->runs) return RSP_OK;
    pthread_getcpuclockid(pthread_self(), &dog->owner_clock);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&dog->stopped, &monotonic);
    pthread_condattr_destroy(&monotonic);
    int error = pthread_create(&dog->thread, NULL, watch, dog);
    if (error == 0) return RSP_OK;
    dog->runs = false;
    return RSP_FAIL(RSP_SYSTEM, "could not start the thread for --timeout: %s", strerror(error));
}

void watchdog_stop(watchdog *dog) {
    if (!dog->runs) return;
    pthread_mutex_lock(&dog->lock);
    dog->runs = false;
    pthread_cond_signal(&dog->stopped);
    pthread_mutex_unlock(&dog->lock);
    pthread_join(dog->thread, NULL);
    pthread_cond_destroy(&dog->stopped);
}

static void exit_now(int number) {
    (void)number;
    _exit(EXIT_FAILURE);
}

void watchdog_bark(int rank, const char *fault, double timeout) {
    drafts_remove();
    signal(SIGALRM, exit_now);
    alarm(SECONDS_TO_EXIT);
    message_print("rank %d %s for %g seconds, so the job ends; --timeout sets that limit", rank, fault,
                  timeout);
}
