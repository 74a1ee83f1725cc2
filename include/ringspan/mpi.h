/* Groups over MPI, in the optional library ringspan_mpi. */
#ifndef RINGSPAN_MPI_H
#define RINGSPAN_MPI_H

#include <mpi.h>
#include <ringspan/group.h>

RSP_BEGIN_DECLARATIONS

/* Collective. The group talks on a duplicate of `communicator`, so the caller's own messages are safe.
 * MPI is called only from the thread that calls ringspan: with more threads, MPI_THREAD_FUNNELED is enough.
 * Destroy the group before MPI_Finalize. rsp_group_abort, and a failure in the middle of a transfer, print
 * the cause and call MPI_Abort, because MPI has no other way to take a message back. Bad input never does. */
RSP_API rsp_status rsp_group_from_mpi(MPI_Comm communicator, rsp_group **group);

/* Collective. Fills `nodes`, which has an entry for each rank, for the field of that name in
 * rsp_plan_options. */
RSP_API rsp_status rsp_nodes_from_mpi(MPI_Comm communicator, int64_t *nodes);

RSP_END_DECLARATIONS
#endif
