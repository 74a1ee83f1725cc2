/* Which replica takes which of a step's rows. Replicas fetch each layer's weights together, so they work in
 * rounds, and a round lasts as long as its heaviest share. Rows of like work therefore go into one round, and
 * a replica that would wait takes further rows at once, as far as its memory lets it. */
#ifndef APP_TRAIN_ROUNDS_H
#define APP_TRAIN_ROUNDS_H

#include "model/config.h"
#include "rows/rows.h"

typedef struct dealt_row {
    const row *whole;
    double work;
    int64_t round, replica;
} dealt_row;

/* Starts zeroed. */
typedef struct rounds {
    int64_t count;
    double work;                /* of all rows, in useful FLOP */
    RSP_LIST(dealt_row) dealt;  /* by round */
    RSP_LIST(piece) own_pieces; /* of the row that was joined last */
} rounds;

/* A replica takes further rows in a round up to `most_tokens` in all, and so none at 0. */
rsp_status rounds_deal(rounds *r, const model_config *config, const row *rows, int64_t count,
                       int64_t replicas, int64_t most_tokens);
void rounds_free(rounds *r);

/* A replica's rows of a round as one, which may be empty. It is valid until the next call. */
rsp_status rounds_join(rounds *r, int64_t round, int64_t replica, row *joined);

/* The first of them, or NULL. */
const row *rounds_first_row(const rounds *r, int64_t round, int64_t replica);

#endif
