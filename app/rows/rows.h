/* From pieces to rows and steps. Nothing here depends on the degrees, so all train on the same. */
#ifndef APP_ROWS_ROWS_H
#define APP_ROWS_ROWS_H

#include "rows/inventory.h"

typedef struct row {
    const piece *pieces;
    int64_t piece_count, tokens, targets;
} row;

/* Where a source's next piece is. A pass's order follows from the seed and its number, so this is all of the
 * random state too. */
typedef struct data_position {
    int64_t pass, family, member; /* `family` counts in the pass's order */
    int64_t tokens;               /* taken so far */
} data_position;

typedef struct shuffled_pass {
    int64_t pass;
    uint32_t *families; /* NULL before the first, and in the data's order */
} shuffled_pass;

typedef struct packer {
    const inventory *inventory;
    data_position *positions; /* by source; they may be set between steps */
    shuffled_pass *orders;
    RSP_LIST(piece) pieces;
    RSP_LIST(row) rows; /* of the last step */
} packer;

/* Free `p`, also after a failure. */
rsp_status packer_init(packer *p, const inventory *from);
void packer_free(packer *p);

/* What it holds for shuffling. */
int64_t packer_order_bytes(const inventory *from);

/* Replaces `rows` by the next step's. A pass's last step may be short; a blend has no passes. */
rsp_status packer_next_step(packer *p);

/* Whether the last step was the last of a pass. */
bool packer_ended_pass(const packer *p);

/* Of the first pass, or of as many tokens of a blend. Of much data, they are estimated from its start. */
typedef struct packing_summary {
    int64_t rows, tokens; /* a shared prompt counts once */
    bool is_estimate;
} packing_summary;

rsp_status packing_summarize(const inventory *from, packing_summary *summary);

/* Of queries and keys, under a window or without one (0). */
int64_t row_pairs(const row *whole, int64_t window);

#endif
