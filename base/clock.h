#ifndef RSP_BASE_CLOCK_H
#define RSP_BASE_CLOCK_H

#include <time.h>

static inline double rsp_read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* From a start that all processes of one machine share. */
static inline double rsp_seconds(void) { return rsp_read_clock(CLOCK_MONOTONIC); }

#endif
