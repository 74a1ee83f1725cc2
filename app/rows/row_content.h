/* A row's tokens, fetched from the data when its turn comes. */
#ifndef APP_ROWS_ROW_CONTENT_H
#define APP_ROWS_ROW_CONTENT_H

#include "rows/rows.h"

/* Starts zeroed. An entry is a target of a piece, masked or not; they count through the row. */
typedef struct row_content {
    RSP_LIST(int32_t) ids;              /* by token of the row */
    RSP_LIST(int32_t) targets;          /* by entry */
    RSP_LIST(float) logprobs[POLICIES]; /* by entry, where the record has them */
} row_content;

/* A token's id and target, its entry in the loss mask, and both log-probs. */
enum { ROW_TOKEN_BYTES = 17 };

/* The targets are the labels, or with `ignores_labels` the ids. */
rsp_status row_content_fetch(row_content *content, const row *whole, bool ignores_labels);
void row_content_free(row_content *content);

#endif
