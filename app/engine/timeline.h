/* Declares the timeline: when each rank computed what and when it waited, in the JSON that Perfetto opens. */
#ifndef APP_ENGINE_TIMELINE_H
#define APP_ENGINE_TIMELINE_H

#include <ringspan/collectives.h>
#include <ringspan/limits.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/status.h"
#include "device/device.h"

typedef struct interval {
    double start, end;
    char name[32];
} interval;

typedef struct timeline {
    rsp_group *group; /* NULL if nothing is recorded */
    device *device;
    double origin;
    interval phase; /* the open one */
    RSP_LIST(interval) intervals;
    int64_t *counts;   /* of each rank's intervals */
    rsp_status status; /* of recording */
    const char *path;
    FILE *stream; /* on rank 0 */
} timeline;

/* Collective. A NULL path records nothing. Close `t`, also after a failure. */
rsp_status timeline_open(timeline *t, device *d, const char *path);
void timeline_close(timeline *t);

/* Collective. Waits for the device, ends the open phase and starts one. `t` may be NULL, and an index below 0
 * is not shown. */
void timeline_mark(timeline *t, const char *name, int64_t index);

/* Collective. Ends the open phase, and has rank 0 append all ranks' intervals to the file. */
rsp_status timeline_flush(timeline *t);

#endif
