/* The ranks that a launcher started, over MPI. A process joins them once, so the state is the module's. */
#ifndef APP_LAUNCH_PROCESSES_H
#define APP_LAUNCH_PROCESSES_H

#include "launch/launch.h"

/* Sets the launch's group and its ranks by machine. From here on, its timeout holds. */
rsp_status processes_join(launch *l);

/* Does nothing in a process that has not joined. */
void processes_leave(rsp_status status);

#endif
