/* In place of processes.c, in a build without MPI. */
#include "launch/processes.h"

rsp_status processes_join(launch *l) {
    (void)l;
    return RSP_FAIL(RSP_UNSUPPORTED, "a launcher started this program, but it was built without MPI; install "
                                     "MPI and build it again, or start it alone with --cp");
}

void processes_leave(rsp_status status) { (void)status; }
