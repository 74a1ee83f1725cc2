/* The pieces that the data's documents make at one row length, listed once for all ranks of a process. */
#ifndef APP_ROWS_INVENTORY_H
#define APP_ROWS_INVENTORY_H

#include "io/corpus.h"
#include "io/spool.h"

typedef enum overlong { OVERLONG_ERROR, OVERLONG_DROP, OVERLONG_TRUNCATE } overlong;

typedef struct packing {
    int64_t seq_len, rows_per_step, seed;
    bool in_order;
    overlong overlong;       /* for a document with labels that is longer than a row */
    bool copy_prompts;       /* or else the responses in a row share theirs */
    bool for_scoring;        /* no target is lost at a cut, and a document with labels may be cut */
    const char *length_flag; /* for messages, if it is not --seq-len */
} packing;

/* A document, or a part of a long one. It is one sample of the loss. */
typedef struct piece {
    const corpus *data;
    int64_t index; /* of its document there */
    document record;
    rsp_range tokens, targets; /* in the document; some of the targets may be masked */
    /* Where prompts are shared: its length, and how many pieces back in the row it is held. Else 0. */
    int64_t prompt, behind_holder;
} piece;

/* Pieces with one prompt are a family, which is shuffled as one. Any other piece is a family by itself. */
typedef struct source {
    corpus *data;
    double weight;
    spool pieces, families; /* where each piece starts, family after family; each family's first piece */
    int64_t family_count, tokens;
} source;

/* Set `packing` in a zeroed one, and add sources. Several are blended by their weights. */
typedef struct inventory {
    packing packing;
    RSP_LIST(source) sources;
    int64_t documents, tokens, pieces, longest_piece, overlong_documents, lost_tokens;
} inventory;

/* Takes over `data`, also if it fails. */
rsp_status inventory_add(inventory *c, corpus *data, double weight);

/* The same for one source that is scored in its order. A `seq_len` of 0 cuts nothing, and becomes at least
 * `usual_row_tokens`. */
rsp_status inventory_for_scoring(inventory *c, corpus *data, int64_t usual_row_tokens);
void inventory_free(inventory *c);

static inline bool inventory_blends(const inventory *c) { return c->sources.count > 1; }

/* No row is longer. */
static inline int64_t inventory_most_row_tokens(const inventory *c) {
    return inventory_blends(c) ? c->packing.seq_len : rsp_min(c->packing.seq_len, c->tokens);
}

/* `*members` gets the family's size. Fails if there is no such member. */
rsp_status inventory_piece(const inventory *c, const source *from, int64_t family, int64_t member,
                           piece *found, int64_t *members);

#endif
