/* A pass as work lists for our GPU kernels: one launch for each stage, whatever its mask. */
#ifndef RSP_PLAN_WORK_LIST_H
#define RSP_PLAN_WORK_LIST_H

#include "plan/steps.h"
#include "plan/work_tables.h"

/* `lists` starts zeroed, and is to be freed also after a failure. */
rsp_status rsp_work_lists_create(const rsp_pass *pass, const rsp_tile_shape shapes[RSP_SIDES],
                                 rsp_work_lists *lists);
void rsp_work_lists_free(rsp_work_lists *lists);

#endif
