/* An attention problem as the tests state it: the mask by its definition, the data whole and in float64. */
#ifndef TESTS_PROBLEM_H
#define TESTS_PROBLEM_H

#include <ringspan/ringspan.h>

enum { MOST_DOCUMENTS = 64, MOST_SLICES = 32, MOST_HEADS = 64, MOST_RUNS = 64 };

typedef enum memory_order { TOKEN_MAJOR, HEAD_MAJOR, WITH_GAPS, MEMORY_ORDERS } memory_order;

typedef struct problem {
    int64_t documents, lengths[MOST_DOCUMENTS], prefixes[MOST_DOCUMENTS], parents[MOST_DOCUMENTS];
    bool has_prefixes, has_parents;
    rsp_mask_options mask;
    bool has_slices; /* in place of the options, over one document */
    int64_t slice_count;
    rsp_slice slices[MOST_SLICES];
    rsp_predicate *predicate;

    rsp_shape shape;
    rsp_scores scores; /* problem_fill sets its pointers */
    bool has_alibi, has_sinks, has_bias, has_d_lse;

    int degree, threads;
    const char *isa;
    rsp_layout_kind layout;
    rsp_plan_options plan;
    memory_order order;
    uint64_t seed;
    double lse_slack; /* for kernels with an approximate exponential */

    /* From problem_fill. Arrays are [tokens, heads, width], and hold values that the type can. */
    int64_t tokens;
    double *q, *k, *v, *d_out, *d_lse;
    float slopes[MOST_HEADS], sinks[MOST_HEADS], *bias;
    int64_t bias_count;
} problem;

typedef struct answer {
    double *out, *lse, *dq, *dk, *dv;
    double d_sinks[MOST_HEADS];
} answer;

/* Plain causal attention in fp32 on one head of size 1, on a zigzag ring. */
problem problem_of(int degree, const int64_t *lengths, int64_t documents);
#define PROBLEM(degree, ...) \
    problem_of(degree, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

/* Draws everything: mask, scores, lengths, heads, type, degree, layout, strategy and budget. */
problem problem_draw(uint64_t seed);

/* Allocates the data, and fills it with standard normal numbers. */
void problem_fill(problem *p);
void problem_free(problem *p);
void problem_print(const problem *p);

/* Unsharded, dense and in float64. It shares no code with the library. */
answer reference_answer(const problem *p);
bool reference_sees(const problem *p, int64_t query, int64_t key);

answer answer_for(const problem *p);
void answer_free(answer *a);

/* True if |got - want| <= absolute + relative |want| + of_largest max|want| everywhere; else prints where
 * not. */
typedef struct tolerance {
    double absolute, relative, of_largest;
} tolerance;
bool answers_agree(const problem *p, const answer *got, const answer *want, tolerance allowed);
tolerance usual_tolerance(rsp_type type);

#endif
