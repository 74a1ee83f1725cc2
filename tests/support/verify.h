#ifndef TESTS_SUPPORT_VERIFY_H
#define TESTS_SUPPORT_VERIFY_H

#include "plan/lower.h"
#include "plan/work_list.h"

/* Shows of all ranks' plans that each pair of the mask is computed once for each head, each send has its
 * receive, no rank waits for ever, no buffer is touched while a transfer uses it, and the forms for GPU
 * kernels have the same pairs. */
rsp_status rsp_plan_verify(const rsp_plan *const *plans, int degree);

/* Shows that each lowered form of sorted blocks keeps its rules, and has their pairs and no others. */
rsp_status rsp_verify_lowering(const rsp_block *blocks, int64_t count, int64_t queries, int64_t keys);
rsp_status rsp_verify_tiles(const rsp_block *blocks, int64_t count, rsp_tiling tiling,
                            const rsp_tile_list *tiles);
rsp_status rsp_verify_grid(const rsp_block *blocks, int64_t count, const rsp_grid *grid);

/* Shows that each launch has its stage's pairs once on each side, with the right indices and offsets, that no
 * two items share a row, and that visits and overlaps are marked as they happen. */
rsp_status rsp_verify_work_lists(const rsp_pass *pass, const rsp_work_lists *lists);

#endif
