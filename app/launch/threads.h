/* Ranks as threads of this process, under the launch's timeout. */
#ifndef APP_LAUNCH_THREADS_H
#define APP_LAUNCH_THREADS_H

#include "launch/launch.h"

rsp_status threads_run(const launch *l, rsp_rank_body *body, void *context);

#endif
