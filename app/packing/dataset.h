/* Declares the dataset: the samples that the documents of one or more corpora give at one row length. A
 * process lists them once for all its ranks. */
#ifndef APP_PACKING_DATASET_H
#define APP_PACKING_DATASET_H

#include "data/corpus.h"
#include "os/spool.h"

typedef enum overlong { OVERLONG_ERROR, OVERLONG_DROP, OVERLONG_TRUNCATE } overlong;

typedef struct packing {
    int64_t seq_len, rows_per_step, seed;
    bool in_order;
    overlong overlong;       /* what to do with a labelled document that is longer than a row */
    bool copy_prompts;       /* otherwise the responses in a row share their prompt */
    bool for_scoring;        /* no target is lost at a cut, and a document with labels may be cut */
    const char *length_flag; /* for messages, if it is not --seq-len */
} packing;

/* A sample of the loss: a document, or a part of a long one. */
typedef struct sample {
    const corpus *data;
    int64_t index; /* of its document there */
    document record;
    rsp_range tokens, targets; /* in the document; some of the targets may be masked */
    /* If the prompt is shared, these are its length and how many samples back in the row it is. Otherwise
     * they are 0. */
    int64_t prompt, prompt_distance;
} sample;

/* Samples with the same prompt form a group, which is shuffled as one. Any other sample is its own group. */
typedef struct source {
    corpus *data;
    double weight;
    spool samples, groups; /* where each sample starts, group by group; each group's first sample */
    int64_t group_count, tokens;
} source;

/* Set `packing` in a zeroed one, and add sources. Several are blended by their weights. */
typedef struct dataset {
    packing packing;
    RSP_LIST(source) sources;
    int64_t documents, tokens, samples, longest_sample, overlong_documents, lost_tokens;
} dataset;

/* Takes ownership of `data`, also if it fails. */
rsp_status dataset_add(dataset *c, corpus *data, double weight);

/* The same for one source that is scored in its order. A `seq_len` of 0 cuts nothing, and becomes at least
 * `usual_row_tokens`. */
rsp_status dataset_for_scoring(dataset *c, corpus *data, int64_t usual_row_tokens);
void dataset_free(dataset *c);

static inline bool dataset_blends(const dataset *c) { return c->sources.count > 1; }

/* No row is longer. */
static inline int64_t dataset_most_row_tokens(const dataset *c) {
    return dataset_blends(c) ? c->packing.seq_len : rsp_min(c->packing.seq_len, c->tokens);
}

/* `*members` gets the group's size. Fails if there is no such member. */
rsp_status dataset_sample(const dataset *c, const source *from, int64_t group, int64_t member, sample *found,
                          int64_t *members);

#endif
