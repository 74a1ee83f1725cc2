/* Documents as a layout cuts them. Recurrent layers and convolutions work on these, and ignore the mask's
 * pairs. */
#ifndef RSP_PLAN_SECTIONS_H
#define RSP_PLAN_SECTIONS_H

#include "plan/layout.h"
#include "plan/nodes.h"

/* What one run holds of one document. */
typedef struct rsp_section {
    int64_t start, tokens;
    int64_t rank, row;
    int64_t previous;  /* the section that it goes on from, in its document or that one's parent, or -1 */
    bool is_continued; /* whether it is some section's `previous` */
} rsp_section;

typedef RSP_LIST(rsp_section) rsp_section_list;

/* Of all ranks, in the sequence's order, so each comes after its `previous`. The list starts zeroed, and is
 * to be freed after a failure too. */
rsp_status rsp_find_sections(const rsp_mask *mask, const rsp_layout *layout, rsp_section_list *sections);

/* The cost model's seconds for what the layout's cuts add to a recurrent layer, forward plus backward. */
rsp_status rsp_recurrent_seconds(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                 const rsp_plan_options *options, const rsp_nodes *nodes, double *seconds);

#endif
