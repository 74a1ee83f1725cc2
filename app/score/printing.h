/* A record's scores as a line of JSON. The numbers read back to the same bits. */
#ifndef APP_SCORE_PRINTING_H
#define APP_SCORE_PRINTING_H

#include <stdio.h>

#include "io/corpus.h"

typedef RSP_LIST(float) float_list;

typedef struct scores {
    float_list logprobs, entropy;
} scores;

/* `add` has a bit for each policy. With any, the line is the record itself, which the corpus has kept, with
 * the log-probs in those policies' fields. */
rsp_status print_scores(FILE *stream, const corpus *data, int64_t index, const scores *s, unsigned add);

#endif
