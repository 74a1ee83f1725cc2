/* Planning: which rank holds which tokens (the layout), and what a rank does with them (its plan).
 * It is pure, with no I/O and no peers, so one process can look at any rank of any degree.
 * Layouts and plans never change once made, and outlive what they were made from. */
#ifndef RINGSPAN_PLAN_H
#define RINGSPAN_PLAN_H

#include <ringspan/mask.h>

RSP_BEGIN_DECLARATIONS

typedef struct rsp_layout rsp_layout;
typedef struct rsp_plan rsp_plan;

typedef enum rsp_layout_kind {
    RSP_LAYOUT_AUTO = 0,         /* the cheapest of the others under the cost model */
    RSP_LAYOUT_CONTIGUOUS,       /* one run a rank */
    RSP_LAYOUT_ZIGZAG,           /* of 2P chunks, rank r has chunks r and 2P - 1 - r */
    RSP_LAYOUT_ZIGZAG_DOCUMENTS, /* the same inside each document */
    RSP_LAYOUT_BALANCED,         /* equal tokens and equal work, cut where few keys cross */
    RSP_LAYOUT_WHOLE_DOCUMENTS,  /* the same, but a short document lies on one rank */
    RSP_LAYOUT_CUSTOM,           /* made by rsp_layout_from_runs */
} rsp_layout_kind;

typedef enum rsp_strategy {
    RSP_STRATEGY_AUTO = 0,  /* the cheapest of the others under the cost model */
    RSP_STRATEGY_RING,      /* keys arrive from one owner at a time */
    RSP_STRATEGY_ALLGATHER, /* keys arrive from all owners at once */
    RSP_STRATEGY_ALLTOALL,  /* an all-to-all gives each rank all tokens of some heads (Ulysses) */
    RSP_STRATEGY_HYBRID, /* all-to-all inside Ulysses groups of consecutive ranks, and a ring across them */
    RSP_STRATEGY_RELAY,  /* a key enters each node once, and its gradient is summed there before it leaves */
} rsp_strategy;

typedef struct rsp_shape {
    int64_t heads, kv_heads; /* kv_heads divides heads */
    int64_t dim, value_dim;  /* 1 to 256 */
    rsp_type type;           /* of q, k, v, the output and their gradients */
} rsp_shape;

/* Start from RSP_PLAN_DEFAULTS. From `ranks_per_node` to `latency`, and with `nodes`, they describe the
 * machine. */
typedef struct rsp_plan_options {
    size_t size;
    rsp_strategy strategy;
    int ulysses_degree; /* the ranks in a Ulysses group; 0 leaves it to the cost model */
    int64_t
        key_budget; /* the most bytes that a rank holds of travelling keys and gradients; 0 for no limit */
    int64_t ranks_per_node;           /* consecutive ones; 0 if all are on one node */
    double flops;                     /* a rank's, in attention */
    double bandwidth, node_bandwidth; /* bytes a second into a rank: from other nodes, and from its own */
    double latency;                   /* seconds until an exchange's first bytes arrive */
    /* The forward pass gives a document the same bits at every degree, layout, strategy, budget and packing,
     * for one build and instruction set. The mask may have no parents. Backward is not affected. */
    bool exact;
    /* NULL, or in place of `ranks_per_node` a number for each rank: ranks with the same one share a node. */
    const int64_t *nodes;
    /* For RSP_LAYOUT_AUTO: the model's recurrent layers, beside those of its masks. Each pays for every cut
     * in a document. */
    int64_t recurrent_layers;
} rsp_plan_options;

#define RSP_PLAN_DEFAULTS \
    { sizeof(rsp_plan_options), RSP_STRATEGY_AUTO, 0, 0, 0, 2e11, 3e9, 1e10, 5e-6, false, NULL, 0 }

/* Rank `rank` holds tokens [start, end). */
typedef struct rsp_run {
    int64_t start, end;
    int rank;
} rsp_run;

/* One layout for all of a model's layers. `masks` has an entry for each layer, or one for all.
 * `options` may be NULL. The two balanced kinds look only at its nodes. `shape` is for RSP_LAYOUT_AUTO, and
 * may be NULL for other kinds. */
RSP_API rsp_status rsp_layout_create(rsp_layout_kind kind, const rsp_mask *const *masks, int64_t mask_count,
                                     int degree, const rsp_shape *shape, const rsp_plan_options *options,
                                     rsp_layout **layout);

/* The caller's own. The runs cover each token once, and a rank keeps its runs in the order given. */
RSP_API rsp_status rsp_layout_from_runs(int64_t tokens, int degree, const rsp_run *runs, int64_t count,
                                        rsp_layout **layout);

RSP_API void rsp_layout_destroy(rsp_layout *layout);

/* The kind that was chosen, so never RSP_LAYOUT_AUTO. */
RSP_API rsp_layout_kind rsp_layout_kind_of(const rsp_layout *layout);

/* A shard may be uneven or empty. Both give a count of -1 for a rank that the layout does not have. */
RSP_API int64_t rsp_layout_tokens(const rsp_layout *layout, int rank);
RSP_API const rsp_run *rsp_layout_runs(const rsp_layout *layout, int rank, int64_t *count);

/* Copies a rank's part out of an array with `token_bytes` for each token. See also rsp_unshard. */
RSP_API rsp_status rsp_shard(const rsp_layout *layout, int rank, const void *whole, int64_t token_bytes,
                             void *shard);

/* One rank's steps, forward and backward. `options` may be NULL. */
RSP_API rsp_status rsp_plan_create(const rsp_mask *mask, const rsp_layout *layout, int rank,
                                   const rsp_shape *shape, const rsp_plan_options *options, rsp_plan **plan);
RSP_API void rsp_plan_destroy(rsp_plan *plan);

typedef struct rsp_pass_summary {
    int64_t bytes_sent, bytes_received;
    int64_t buffer_bytes, key_buffer_bytes; /* all working memory, and the part that `key_budget` limits */
} rsp_pass_summary;

typedef struct rsp_plan_summary {
    rsp_strategy strategy; /* the one chosen, so never RSP_STRATEGY_AUTO */
    int ulysses_degree;
    int64_t tokens, own_pairs; /* the rank's tokens, and the query-key pairs of their queries */
    int64_t pairs, heads;      /* it computes so many pairs for each of so many heads */
    int64_t keys_received;     /* in the forward pass, in tokens */
    rsp_pass_summary forward, backward;
    int64_t bytes_sent_between_nodes, bytes_received_between_nodes; /* in forward plus backward */
} rsp_plan_summary;

RSP_API const rsp_plan_summary *rsp_plan_summarize(const rsp_plan *plan);

/* The summary of the plan that rsp_plan_create would make, in a fraction of its time. */
RSP_API rsp_status rsp_plan_count(const rsp_mask *mask, const rsp_layout *layout, int rank,
                                  const rsp_shape *shape, const rsp_plan_options *options,
                                  rsp_plan_summary *summary);

/* The cost model's seconds for forward plus backward. Replaces what `options` leaves open by its choice. */
RSP_API rsp_status rsp_predict(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                               rsp_plan_options *options, double *seconds);

/* Into how many chunks the key budget cuts each ring step's keys in backward, or 0 if it is too small for
 * any. A plan's steps grow with it. `options` has been through rsp_predict. */
RSP_API rsp_status rsp_count_chunks(const rsp_layout *layout, const rsp_shape *shape,
                                    const rsp_plan_options *options, int64_t *chunks);

/* For a trainer that sizes its memory before it sees a mask. `shard_tokens` is the most that a rank will
 * hold. Sets a `key_budget` of 0 to what a ring needs to fetch a shard at a time. Gives the most
 * `buffer_bytes` of any plan under these options, whatever its mask and layout. */
RSP_API rsp_status rsp_workspace_bound(const rsp_shape *shape, int degree, int64_t shard_tokens,
                                       rsp_plan_options *options, int64_t *bytes);

RSP_END_DECLARATIONS
#endif
