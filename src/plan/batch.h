/* A batch of rows as one sequence, so that one pass computes all of them. Token i of row b has the index
 * b * row_pitch + i, and a rank holds its tokens of row 0, then its tokens of row 1, and so on. */
#ifndef RSP_PLAN_BATCH_H
#define RSP_PLAN_BATCH_H

#include "plan/layout.h"

/* The rows have the same number of tokens, and there is one at least. */
rsp_status rsp_mask_of_batch(const rsp_mask *const *rows, int64_t count, rsp_mask **mask);

/* `row` is the layout of each row, and `batch` comes from rsp_mask_of_batch. */
rsp_status rsp_layout_of_batch(const rsp_layout *row, const rsp_mask *batch, rsp_layout **layout);

#endif
