/* One rank's steps for the layers that carry something from token to token: convolutions and recurrences.
 * Whoever carries them out needs to know no mask or layout. Backward takes the same steps in reverse. */
#ifndef RSP_PLAN_RECURRENCE_H
#define RSP_PLAN_RECURRENCE_H

#include "plan/sections.h"

/* So many rows of a table, from `row` on, go to a peer or come from it. The peer may be the rank itself. */
typedef struct rsp_move {
    int64_t peer, row, rows;
} rsp_move;

/* Copies rows from one table on each rank into another. Between two ranks, moves match in their order. */
typedef struct rsp_row_route {
    RSP_LIST(rsp_move) sends, receives;
    int64_t rows; /* of this rank's table that is filled. Those that no move fills are zero */
} rsp_row_route;

/* On rows of the scan's table: states[to] += transitions[to] x states[from]. */
typedef struct rsp_scan_step {
    int64_t to, from, rows;
} rsp_scan_step;

/* A section *resumes* if it has a `previous`. A rank's tables list its sections in the order of `sections`.
 */
typedef struct rsp_recurrence {
    rsp_section_list sections; /* the rank's own, in the sequence's order */
    bool has_cuts;             /* whether any section of any rank resumes */

    /* A convolution. From the rank's tokens to the halo: for each section that resumes, the inputs before it.
     */
    rsp_row_route halo;

    /* A recurrence. A section maps the state that it starts from to `transition x state + end`. A document's
     * heads are shared out among the ranks that hold it, and each scans over all of its sections for those.
     * Tables have a row for each section and head. */
    rsp_row_route ends, transitions; /* from the sections that are continued, to the scan's table */
    RSP_LIST(rsp_scan_step) scan;
    rsp_row_route starts; /* from there to the sections that resume */
} rsp_recurrence;

/* A convolution has a `history` of its width less one, and 0 `heads`. A recurrence has no history. */
rsp_status rsp_recurrence_create(const rsp_mask *mask, const rsp_layout *layout, int rank, int64_t history,
                                 int64_t heads, rsp_recurrence **recurrence);
void rsp_recurrence_destroy(rsp_recurrence *recurrence);

#endif
