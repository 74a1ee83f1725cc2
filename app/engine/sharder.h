/* Declares how a row becomes this rank's shard of it: plans, ids, positions and loss terms. */
#ifndef APP_ENGINE_SHARDER_H
#define APP_ENGINE_SHARDER_H

#include <ringspan/terms.h>

#include "engine/decoder.h"
#include "packing/rows.h"

typedef struct splitting {
    rsp_layout_kind layout;
    rsp_plan_options plan;
    rsp_type type; /* of queries, keys and values */
} splitting;

/* One document of a row's mask: where it lies in the row, and its first token's position. */
typedef struct segment {
    rsp_range tokens;
    int64_t position;
} segment;

typedef struct sharder {
    int rank, degree;
    const model_config *config;
    splitting how;
    /* These describe the whole row. */
    RSP_LIST(segment) segments;
    RSP_LIST(int64_t) lengths, parents; /* by segment */
    RSP_LIST(int64_t) first_segments;   /* by sample */
    RSP_LIST(rsp_response) responses;
    RSP_LIST(bool) loss_mask;
    /* These describe this rank's shard. */
    rsp_plan *plans[MASK_KINDS]; /* one for each kind of mask that the layers use */
    rsp_terms *terms;
    int64_t *ids;
    int64_t *positions, *indices; /* in its document, and in the row */
    RSP_LIST(int64_t) targets;    /* by term */
} sharder;

/* The bytes per token: its id, position and index, and what the sharder and the loss hold on the host for its
 * term. */
enum { SHARD_TOKEN_BYTES = 24 + 8 + 24 + 8 };

/* The most tokens of a row that any built-in layout gives one rank. */
int64_t most_shard_tokens(int64_t row_tokens, int degree);

/* Free `s`, also after a failure. */
rsp_status sharder_init(sharder *s, int rank, int degree, const model_config *config, splitting how,
                        int64_t most_row_tokens);
void sharder_free(sharder *s);

/* `*made` and the terms are valid until the next call. */
rsp_status sharder_cut(sharder *s, const row *whole, const row_content *content, shard *made);

#endif
