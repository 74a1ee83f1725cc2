/* Inside a layout: the same runs in two orders. */
#ifndef RSP_PLAN_LAYOUT_H
#define RSP_PLAN_LAYOUT_H

#include <ringspan/plan.h>

#include "plan/mask.h"

typedef RSP_LIST(rsp_run) rsp_run_list;

struct rsp_layout {
    rsp_layout_kind kind;
    int64_t tokens, run_count;
    int degree;
    rsp_run *by_rank;     /* each rank's in the order of its rows */
    rsp_run *by_start;    /* ascending */
    int64_t *first_run;   /* [degree + 1]: where a rank's runs start in `by_rank` */
    int64_t *first_token; /* [degree + 1]: the tokens of all lower ranks */
    int64_t largest_shard;
    uint64_t hash;
};

rsp_status rsp_check_degree(int degree);

/* rsp_layout_from_runs without its checks, so the runs may leave tokens out. */
rsp_status rsp_layout_from_sound_runs(int64_t tokens, int degree, const rsp_run *runs, int64_t count,
                                      rsp_layout **layout);

/* Fails if cutting the mask's slices by the owners of their keys would take too long. */
rsp_status rsp_check_owners(const rsp_mask *mask, int degree);

/* The tokens of a range of ranks. */
static inline int64_t rsp_tokens_of(const rsp_layout *layout, rsp_range ranks) {
    return layout->first_token[ranks.end] - layout->first_token[ranks.start];
}

#endif
