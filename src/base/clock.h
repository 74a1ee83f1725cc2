#ifndef RSP_BASE_CLOCK_H
#define RSP_BASE_CLOCK_H

#include <time.h>

/* From a start that all processes of one machine share. */
static inline double rsp_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

#endif
