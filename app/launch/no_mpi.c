/* Takes the place of mpi_job.c in a build without MPI. */
#include "launch/mpi_job.h"

rsp_status mpi_join(double timeout, mpi_ranks *joined) {
    (void)timeout, (void)joined;
    return RSP_FAIL(RSP_UNSUPPORTED, "a launcher started this program, but it was built without MPI; install "
                                     "MPI and build it again, or start it alone with --cp");
}

void mpi_leave(rsp_status status) { (void)status; }
