/* From a row to this rank's shard of it: plan, ids, positions and loss terms. */
#ifndef APP_TRAIN_SHARDING_H
#define APP_TRAIN_SHARDING_H

#include "model/decoder.h"
#include "train/rows.h"

typedef struct splitting {
    rsp_layout_kind layout;
    rsp_plan_options plan;
} splitting;

typedef struct sharder {
    int rank, degree;
    rsp_shape shape;
    splitting how;
    rsp_plan *plan;
    int32_t *ids;
    int64_t *positions;
    rsp_term *terms;
    RSP_LIST(int64_t) lengths;
    RSP_LIST(rsp_range) places; /* of the row's pieces, in the row */
} sharder;

enum { SHARD_TOKEN_BYTES = sizeof(int32_t) + sizeof(int64_t) + sizeof(rsp_term) };

/* No built-in layout gives a rank more of a row. */
int64_t most_shard_tokens(int64_t row_tokens, int degree);

/* Free `s`, also after a failure. */
rsp_status sharder_init(sharder *s, int rank, int degree, rsp_shape shape, splitting how,
                        int64_t most_row_tokens);
void sharder_free(sharder *s);

/* `*made` is valid until the next call. Every target gets `weight`. */
rsp_status sharder_cut(sharder *s, const dataset *data, const row *whole, double weight, shard *made);

#endif
