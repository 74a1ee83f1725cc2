/* A plan as the card takes it: each step's rows as maps, and each attention step's tiles as cuDNN calls. Like
 * planning, this is pure. */
#ifndef RSP_CUDA_LOWERED_H
#define RSP_CUDA_LOWERED_H

#include "cuda/fused.h"
#include "cuda/rows.h"
#include "plan/steps.h"

enum { RSP_NO_TABLE = -1 };

/* An rsp_row_map, whose links are still a byte of the tables. */
typedef struct rsp_lowered_rows {
    int64_t links, first, used;
    int64_t filled; /* with the padding that a kernel may read */
} rsp_lowered_rows;

typedef struct rsp_fused_call {
    rsp_fused_shape shape;
    rsp_lowered_rows queries, keys;
    int64_t tables[RSP_OPERANDS]; /* for the operands that are tables: their first byte */
    /* If not 0, the rank's heads do not fall into equal groups, and each gets a copy of its KV head. */
    int head_group, head_shift;
    const rsp_fused_plan *plan; /* the device's to fill in */
} rsp_fused_call;

typedef struct rsp_lowered_step {
    rsp_lowered_rows runs;
    rsp_range calls;
} rsp_lowered_step;

typedef struct rsp_lowered {
    RSP_LIST(char) tables; /* all of them, to be copied to the card at once */
    RSP_LIST(rsp_fused_call) calls;
    rsp_lowered_step *steps[2]; /* forward and backward */
} rsp_lowered;

/* `lowered` starts zeroed, and is to be freed also after a failure. */
rsp_status rsp_lower_plan(const rsp_plan *plan, float scale, int capability, rsp_lowered *lowered);
void rsp_lowered_free(rsp_lowered *lowered);

/* Rows that are staged from row `at` on. */
typedef struct rsp_span {
    rsp_range rows;
    int64_t at;
    bool backwards;
} rsp_span;
typedef RSP_LIST(rsp_span) rsp_span_list;

/* Adds zeroed room to the tables, aligned as cuDNN wants it. */
rsp_status rsp_add_table(rsp_lowered *lowered, int64_t bytes, int64_t *start);

/* The spans ascend by `at`, and there is one at least. */
rsp_status rsp_lower_rows(rsp_lowered *lowered, const rsp_span_list *spans, rsp_lowered_rows *rows);

/* Adds the calls of an attention step. `like` has all but the tiles and their tables. */
rsp_status rsp_lower_attention(rsp_lowered *lowered, const rsp_pass *pass, const rsp_step *step,
                               const rsp_fused_call *like, int capability);

#endif
