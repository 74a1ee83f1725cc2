/* From documents to rows and steps. Nothing here depends on the degree, so every degree trains on the same.
 */
#ifndef APP_TRAIN_ROWS_H
#define APP_TRAIN_ROWS_H

#include "base/block.h"
#include "io/dataset.h"

typedef enum overlong { OVERLONG_ERROR, OVERLONG_DROP, OVERLONG_TRUNCATE } overlong;

typedef struct packing {
    int64_t seq_len, rows_per_step, seed;
    bool in_order;
    overlong overlong; /* for a document with labels that is longer than a row */
    bool copy_prompts; /* or else the responses in a row share theirs */
    bool for_scoring;  /* labels and masks do not count: the targets are the ids, also across a cut */
} packing;

/* A document, or a part of a long one. It is one sample of the loss. */
typedef struct piece {
    const document *record;
    rsp_range tokens, targets; /* in the dataset; some of the targets may be masked */
    /* Where prompts are shared: its length, and how many pieces back in the row it is held. Else 0. */
    int64_t prompt, behind_holder;
} piece;

typedef struct row {
    const piece *pieces;
    int64_t piece_count, tokens, targets, pairs;
} row;

typedef struct row_source {
    const dataset *data;
    packing packing;
    RSP_LIST(piece) pieces; /* in the data's order */
    int64_t tokens, longest_piece, overlong_documents, lost_tokens;
    /* Pieces with one prompt are shuffled as one. */
    RSP_LIST(int64_t) families; /* the first piece of each */
    int64_t *next_of_family;    /* by piece; 0 after the last */

    int64_t passes, next_row;
    int64_t *family_order;
    int64_t *latest; /* by eldest document: one more than the index of a piece with that prompt, or 0 */
    piece *shuffled;
    row *rows; /* of the current pass */
    int64_t row_count;
} row_source;

/* Packs the first pass. Free `source`, also after a failure. */
rsp_status rows_init(row_source *source, const dataset *data, packing how);
void rows_free(row_source *source);

/* No row of any pass is longer. */
static inline int64_t rows_most_tokens(const row_source *source) {
    return rsp_min(source->packing.seq_len, source->tokens);
}

/* The next step's rows, valid until the next call. A pass's last step may be short. */
const row *rows_next_step(row_source *source, int64_t *count);

#endif
