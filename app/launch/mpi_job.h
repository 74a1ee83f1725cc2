/* Declares how a process joins the ranks that a launcher started. It joins once, so the state is global. */
#ifndef APP_LAUNCH_MPI_JOB_H
#define APP_LAUNCH_MPI_JOB_H

#include <ringspan/collectives.h>

#include "base/status.h"

typedef struct mpi_ranks {
    rsp_group *group;
    int ranks_here;       /* on this machine */
    const int64_t *nodes; /* by rank; they last as long as the process */
} mpi_ranks;

/* From here on the timeout holds. Leaving does nothing in a process that has not joined. */
rsp_status mpi_join(double timeout, mpi_ranks *joined);
void mpi_leave(rsp_status status);

#endif
