/* Turns signals into a request to stop, which all ranks learn of together. */
#include <signal.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/memory.h"
#include "launch/launch.h"

static atomic_llong asked_at; /* in milliseconds; 0 if never */

/* Launchers and `timeout` may deliver one request twice in a row. */
static void note_request(int number) {
    long long now = 1 + (long long)(rsp_seconds() * 1000), first = 0;
    if (atomic_compare_exchange_strong(&asked_at, &first, now) || number != SIGINT || now < first + 1000)
        return;
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
}

void stop_listen(void) {
    static const int SIGNALS[] = {SIGHUP, SIGTERM, SIGINT, SIGUSR1, SIGUSR2, SIGXCPU};
    struct sigaction hangup;
    bool under_nohup = sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN;
    for (int64_t i = under_nohup; i < RSP_COUNT(SIGNALS); i++)
        sigaction(SIGNALS[i], &(struct sigaction){.sa_handler = note_request, .sa_flags = SA_RESTART}, NULL);
}

rsp_status stop_is_asked(rsp_group *group, bool *asked) {
    double ranks = atomic_load(&asked_at) != 0;
    RSP_TRY(rsp_all_reduce(group, &ranks, 1));
    *asked = ranks > 0;
    return RSP_OK;
}
