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
} packing;

/* Pieces are documents, or parts of a long one, as ranges of the dataset's tokens. */
typedef struct row {
    const rsp_range *pieces;
    int64_t piece_count, tokens, targets, pairs;
} row;

typedef struct row_source {
    const dataset *data;
    packing packing;
    RSP_LIST(rsp_range) pieces; /* in the data's order */
    int64_t tokens, longest_piece, overlong_documents, lost_tokens;

    int64_t passes, next_row;
    rsp_range *shuffled;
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
