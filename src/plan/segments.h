/* Documents as a layout cuts them. Recurrent layers and convolutions work on these, and ignore the mask's
 * pairs. */
#ifndef RSP_PLAN_SEGMENTS_H
#define RSP_PLAN_SEGMENTS_H

#include "plan/layout.h"
#include "plan/nodes.h"

/* What one run holds of one document. */
typedef struct rsp_segment {
    int64_t start, tokens;
    int64_t rank, row;
    int64_t previous;  /* the segment that it goes on from, in its document or that one's parent, or -1 */
    bool is_continued; /* whether it is some segment's `previous` */
} rsp_segment;

typedef RSP_LIST(rsp_segment) rsp_segment_list;

/* Of all ranks, in the sequence's order, so each comes after its `previous`. The list starts zeroed, and is
 * to be freed after a failure too. */
rsp_status rsp_find_segments(const rsp_mask *mask, const rsp_layout *layout, rsp_segment_list *segments);

/* The cost model's seconds for what the layout's cuts add to a recurrent layer, forward plus backward. */
rsp_status rsp_recurrent_seconds(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                 const rsp_plan_options *options, const rsp_nodes *nodes, double *seconds);

#endif
