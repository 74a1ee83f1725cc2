/* From a row to this rank's shard of it: plan, ids, positions and loss terms. */
#ifndef APP_TRAIN_SHARDING_H
#define APP_TRAIN_SHARDING_H

#include <ringspan/terms.h>

#include "model/decoder.h"
#include "train/rows.h"

typedef struct splitting {
    rsp_layout_kind layout;
    rsp_plan_options plan;
} splitting;

/* A document of a row's mask: where it lies in the row, and where it comes from. */
typedef struct stretch {
    rsp_range tokens;
    int64_t source, position; /* of its first token: in the dataset, and in its piece */
} stretch;

typedef struct sharder {
    int rank, degree;
    rsp_shape shape;
    splitting how;
    /* Of the whole row. */
    RSP_LIST(stretch) stretches;
    RSP_LIST(int64_t) lengths, parents; /* by stretch */
    RSP_LIST(int64_t) first_stretches;  /* by piece */
    RSP_LIST(rsp_response) responses;
    RSP_LIST(bool) loss_mask;
    /* Of this rank's part. */
    rsp_plan *plan;
    rsp_terms *terms;
    int32_t *ids;
    int64_t *positions;
    RSP_LIST(int64_t) targets, sources; /* by term: its id, and its place in the dataset */
} sharder;

/* A token's id and position, and what the sharder, the terms and the loss hold for a term. */
enum { SHARD_TOKEN_BYTES = 12 + 16 + 24 + 24 };

/* No built-in layout gives a rank more of a row. */
int64_t most_shard_tokens(int64_t row_tokens, int degree);

/* Free `s`, also after a failure. */
rsp_status sharder_init(sharder *s, int rank, int degree, rsp_shape shape, splitting how,
                        int64_t most_row_tokens);
void sharder_free(sharder *s);

/* `*made` and the terms are valid until the next call. Without `labels`, every id is a target. */
rsp_status sharder_cut(sharder *s, const dataset *data, const int32_t *labels, const row *whole, shard *made);

#endif
