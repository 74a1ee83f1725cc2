/* SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2 and SIGXCPU ask a run to save and stop. */
#ifndef APP_LAUNCH_STOP_H
#define APP_LAUNCH_STOP_H

#include <ringspan/collectives.h>
#include <ringspan/limits.h>

#include "base/status.h"

/* From now on. Ctrl-C again, a second or more later, ends the process at once. */
void stop_listen(void);

/* Collective: whether any rank has been asked. */
rsp_status stop_is_asked(rsp_group *group, bool *asked);

#endif
