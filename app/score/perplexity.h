/* Perplexity in all, and by position: where it stops falling, a model has stopped using its context. */
#ifndef APP_SCORE_PERPLEXITY_H
#define APP_SCORE_PERPLEXITY_H

#include <stdint.h>
#include <stdio.h>

enum { POSITION_BANDS = 32 };

/* Starts zeroed. Each band of positions ends at twice the last one's end. */
typedef struct perplexity {
    int64_t targets[POSITION_BANDS];
    double losses[POSITION_BANDS];
} perplexity;

/* A target's position is the number of tokens that it is predicted from. */
void perplexity_add(perplexity *p, int64_t position, float logprob);
void perplexity_print(const perplexity *p, FILE *stream);

#endif
