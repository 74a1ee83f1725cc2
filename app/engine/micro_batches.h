/* Declares which replica takes which of a step's rows. Replicas gather each layer's weights together, so a
 * micro-batch lasts as long as its slowest replica. Rows of similar work therefore go into the same
 * micro-batch, and a replica that would be idle takes further rows, as far as its memory allows. */
#ifndef APP_ENGINE_MICRO_BATCHES_H
#define APP_ENGINE_MICRO_BATCHES_H

#include "model/config.h"
#include "packing/rows.h"

typedef struct assigned_row {
    const row *whole;
    double work;
    int64_t micro_batch, replica;
} assigned_row;

/* Starts zeroed. */
typedef struct micro_batches {
    int64_t count;
    double work;                  /* of all rows, in useful FLOP */
    RSP_LIST(assigned_row) rows;  /* by micro-batch */
    RSP_LIST(sample) own_samples; /* of the rows that were joined last */
    const row *first_row;         /* of those, or NULL */
} micro_batches;

/* Assigns rows to replicas. In one micro-batch a replica takes more rows until it has `most_tokens`, so 0
 * means one row each. */
rsp_status micro_batches_assign(micro_batches *batches, const model_config *config, const row *rows,
                                int64_t count, int64_t replicas, int64_t most_tokens);
void micro_batches_free(micro_batches *batches);

/* Joins a replica's rows of one micro-batch into one, which may be empty. It is valid until the next call. */
rsp_status micro_batches_join(micro_batches *batches, int64_t micro_batch, int64_t replica, row *joined);

#endif
