/* Declares what `ringspan plan` has worked out, and its four ways of showing it. */
#ifndef APP_CLI_PLAN_H
#define APP_CLI_PLAN_H

#include <ringspan/simulator.h>

#include "options/options.h"

typedef struct preview {
    int degree;
    bool has_timeline;
    int64_t documents;
    rsp_shape shape;
    rsp_mask *mask;
    rsp_layout *layout;
    rsp_plan_options asked, chosen;
    rsp_plan_summary *ranks;
    double planning_seconds, predicted_seconds;
    rsp_simulator *simulator; /* NULL if the job is past its limit */
    rsp_simulation simulated;
} preview;

/* A rank's work is its (query, key) pairs times its heads, divided by the model's heads. Without Ulysses that
 * is simply its pairs. */
static inline double preview_work(const preview *p, int rank) {
    return (double)p->ranks[rank].pairs * (double)p->ranks[rank].heads / (double)p->shape.heads;
}

static inline double preview_mean_work(const preview *p) {
    return (double)rsp_mask_pairs(p->mask) / p->degree;
}

/* Fills in everything behind `asked`, but for the simulation. */
rsp_status preview_make_plans(preview *p, rsp_layout_kind kind);

/* Simulates, and writes every kernel and exchange in Chrome's trace format. */
rsp_status preview_write_timeline(preview *p, const char *path);

void preview_print_json(const preview *p);
rsp_status preview_print_tables(const preview *p);
rsp_status preview_draw(const preview *p, const char *path);

#endif
