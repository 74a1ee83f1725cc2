/* From a row to this rank's shard of it: plans, ids, positions and loss terms. */
#ifndef APP_TRAIN_SHARDING_H
#define APP_TRAIN_SHARDING_H

#include <ringspan/terms.h>

#include "model/decoder.h"
#include "rows/row_content.h"

typedef struct splitting {
    rsp_layout_kind layout;
    rsp_plan_options plan;
} splitting;

/* A document of a row's mask: where it lies in the row, and its first token's position. */
typedef struct stretch {
    rsp_range tokens;
    int64_t position;
} stretch;

typedef struct sharder {
    int rank, degree;
    const model_config *config;
    splitting how;
    /* Of the whole row. */
    RSP_LIST(stretch) stretches;
    RSP_LIST(int64_t) lengths, parents; /* by stretch */
    RSP_LIST(int64_t) first_stretches;  /* by piece */
    RSP_LIST(rsp_response) responses;
    RSP_LIST(bool) loss_mask;
    /* Of this rank's part. */
    rsp_plan *plans[REACHES]; /* those that the layers have */
    rsp_terms *terms;
    int32_t *ids;
    int64_t *positions, *indices; /* in its document, and in the row */
    RSP_LIST(int64_t) targets;    /* by term */
} sharder;

/* A token's id, position and index, and what the sharder, the terms and the loss hold for a term. */
enum { SHARD_TOKEN_BYTES = 20 + 8 + 24 + 24 };

/* No built-in layout gives a rank more of a row. */
int64_t most_shard_tokens(int64_t row_tokens, int degree);

/* Free `s`, also after a failure. */
rsp_status sharder_init(sharder *s, int rank, int degree, const model_config *config, splitting how,
                        int64_t most_row_tokens);
void sharder_free(sharder *s);

/* `*made` and the terms are valid until the next call. */
rsp_status sharder_cut(sharder *s, const row *whole, const row_content *content, shard *made);

#endif
