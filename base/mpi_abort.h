/* Ends an MPI job without losing the message that says why. */
#ifndef RSP_BASE_MPI_ABORT_H
#define RSP_BASE_MPI_ABORT_H

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

enum { RSP_SECONDS_FOR_THE_LAUNCHER = 4 };

static inline bool rsp_has_unread_messages(void) {
    struct stat file;
    int bytes;
    return fstat(STDERR_FILENO, &file) == 0 && S_ISFIFO(file.st_mode) &&
           ioctl(STDERR_FILENO, FIONREAD, &bytes) == 0 && bytes > 0;
}

/* MPICH's launcher passes on an abort before the output that it finds at the same time, and may then exit
 * without that output. What it has read earlier arrives first. */
static inline void rsp_mpi_abort(MPI_Comm communicator) {
    fflush(stderr);
    double end = rsp_seconds() + RSP_SECONDS_FOR_THE_LAUNCHER;
    while (rsp_has_unread_messages() && rsp_seconds() < end) usleep(1000);
    MPI_Abort(communicator, EXIT_FAILURE);
}

#endif
