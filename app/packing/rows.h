/* Declares how samples are packed into rows, and rows into steps. Nothing here depends on the degrees, so
 * every run trains on the same rows. */
#ifndef APP_PACKING_ROWS_H
#define APP_PACKING_ROWS_H

#include "packing/dataset.h"

typedef struct row {
    const sample *samples;
    int64_t sample_count, tokens, targets;
} row;

/* Where a source's next sample is. An epoch's order follows from the seed and the epoch's number, so this is
 * also the whole random state. */
typedef struct data_position {
    int64_t epoch, group, member; /* `group` counts in the epoch's order */
    int64_t tokens;               /* taken so far */
} data_position;

typedef struct shuffled_epoch {
    int64_t epoch;
    uint32_t *groups; /* NULL before the first epoch, and if the data's order is kept */
} shuffled_epoch;

typedef struct packer {
    const dataset *dataset;
    data_position *positions; /* by source; they may be set between steps */
    shuffled_epoch *orders;
    RSP_LIST(sample) samples;
    RSP_LIST(row) rows; /* of the last step */
} packer;

/* Free `p`, also after a failure. */
rsp_status packer_init(packer *p, const dataset *from);
void packer_free(packer *p);

/* The memory that a packer holds for shuffling. */
int64_t packer_order_bytes(const dataset *from);

/* Replaces `rows` by those of the next step. An epoch's last step may be short; a blend has no epochs. */
rsp_status packer_next_step(packer *p);

/* Whether the last step ended an epoch. */
bool packer_ended_epoch(const packer *p);

/* Statistics of the first epoch, or of as many tokens of a blend. Large data is estimated from its start. */
typedef struct packing_summary {
    int64_t rows, tokens; /* a shared prompt counts once */
    bool is_estimate;
} packing_summary;

rsp_status packing_summarize(const dataset *from, packing_summary *summary);

/* Counts a row's (query, key) pairs under a sliding window, or without one if `window` is 0. */
int64_t row_pairs(const row *whole, int64_t window);

/* Starts zeroed. An entry is one target of a sample, masked or not. Entries are numbered through the row. */
typedef struct row_content {
    RSP_LIST(int32_t) ids;              /* by token of the row */
    RSP_LIST(int32_t) targets;          /* by entry */
    RSP_LIST(float) logprobs[POLICIES]; /* by entry, where the record has them */
} row_content;

/* The bytes per token: its id and target, its entry in the loss mask, and both log-probs. */
enum { ROW_TOKEN_BYTES = 17 };

/* The targets are the labels, or with `ignores_labels` the ids. */
rsp_status row_content_fetch(row_content *content, const row *whole, bool ignores_labels);
void row_content_free(row_content *content);

#endif
