/* The scoring loop, as each rank runs it. Rank 0 prints a record as soon as its last row is done. */
#ifndef APP_SCORE_SCORING_H
#define APP_SCORE_SCORING_H

#include <stdio.h>

#include "train/learner.h"

/* Read-only, and shared by the ranks of a process. */
typedef struct scoring {
    learner_settings learner;
    const inventory *data; /* of one source, in its order, a row a step */
    int64_t rows;
    FILE *stream;     /* of rank 0 */
    const char *path; /* for messages */
    unsigned add;     /* as for print_scores */
} scoring;

/* An rsp_rank_body whose context is a `scoring`. */
rsp_status score_rank(rsp_group *group, void *context);

#endif
