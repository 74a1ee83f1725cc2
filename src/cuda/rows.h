/* All arithmetic on a GPU but attention itself. A job is a grid of independent items, each a few columns of
 * one token and head. */
#ifndef RSP_CUDA_ROWS_H
#define RSP_CUDA_ROWS_H

#include <cuda_runtime_api.h>
#include <math.h>

#include "core/array.h"
#include "plan/work_item.h"

enum { RSP_VECTOR_WIDTH = 8 }; /* columns in an item: 16 bytes of halves */
enum { RSP_TOKENS_PER_PARTIAL_SUM = 256 };

/* Where a staged row comes from. Those from one row form a chain, which its first row adds up: no atomics,
 * and one order. */
typedef struct rsp_row_link {
    int32_t row;  /* -1 for padding */
    int32_t next; /* -1 at the chain's end */
    bool is_first;
} rsp_row_link;

/* Staged rows from `used` on are padding. Without links, the others are the rows from `first` on. */
typedef struct rsp_row_map {
    const rsp_row_link *links;
    int64_t first, used;
} rsp_row_map;

/* Each with the arrays that it uses. In forward, `statistics` of zeros mean no key yet. */
typedef enum rsp_row_op {
    RSP_ROWS_CLEAR,            /* to = 0 */
    RSP_ROWS_GATHER,           /* staged to = from, with zeros for padding */
    RSP_ROWS_ADD,              /* to += staged from */
    RSP_ROWS_MERGE_SUMS,       /* folds staged from and lse into the sums `to`, by the old statistics */
    RSP_ROWS_FINISH,           /* to = the sums `from` divided by statistics, which also give lse */
    RSP_ROWS_FINISH_UNVISITED, /* to = 0 and lse = sinks, for the queries that have no visits */
    /* These have one item for a token and head. */
    RSP_ROWS_MERGE_STATISTICS, /* folds staged lse into statistics */
    RSP_ROWS_GATHER_LSE,       /* staged lse = that of statistics */
    RSP_ROWS_PREPARE, /* statistics = [lse, out . d_out - d_lse], with out in `to` and d_out in `from` */
    RSP_ROWS_SINK_PARTIAL_SUMS, /* to = the gradient of sinks from so many tokens' statistics */
    RSP_ROWS_SUM_TOKENS,        /* to = the sum of all tokens of `from` */
    RSP_ROWS_STAND_IN,          /* to = the multiple of d_out, in `from`, whose product with it is delta */
    RSP_ROW_OPS,
} rsp_row_op;

typedef struct rsp_row_job {
    rsp_row_op op;
    int64_t tokens;
    int heads, vectors; /* a token has heads * vectors items */
    rsp_array to, from, statistics, lse, d_lse;
    rsp_row_map map;
    const rsp_visits *visits;
    const float *sinks;
    /* If not 0, staged head h stands for head (h + head_shift) / head_group. */
    int head_group, head_shift;
    /* If not 0, staged lse is [batch, heads, so many tokens]. */
    int64_t lse_period;
} rsp_row_job;

typedef struct rsp_row_vector {
    float at[RSP_VECTOR_WIDTH];
} rsp_row_vector;

RSP_INLINE rsp_row_link rsp_link_of(const rsp_row_map *map, int64_t token) {
    rsp_row_link plain = {token < map->used ? (int32_t)(map->first + token) : -1, -1, token < map->used};
    return map->links && token < map->used ? map->links[token] : plain;
}

RSP_INLINE char *rsp_column_at(const rsp_array *array, int64_t token, int head, int column) {
    return (char *)rsp_array_at(array, token, head) + column * rsp_type_bytes(array->type);
}

/* Whole and aligned vectors move in 16-byte words. */
RSP_INLINE bool rsp_moves_at_once(const rsp_array *array, const char *at, int column) {
    return column + RSP_VECTOR_WIDTH <= array->width && (uintptr_t)at % 16 == 0;
}

RSP_INLINE void rsp_move_word(void *to, const void *from) {
#ifdef __CUDA_ARCH__
    *(uint4 *)to = *(const uint4 *)from;
#else
    memcpy(to, from, 16);
#endif
}

/* Columns past the array's width read as 0. */
RSP_INLINE rsp_row_vector rsp_load(const rsp_array *array, int64_t token, int head, int column) {
    __attribute__((aligned(16))) rsp_row_vector vector = {{0}};
    __attribute__((aligned(16))) uint16_t halves[RSP_VECTOR_WIDTH] = {0};
    if (column >= array->width) return vector;
    const char *at = rsp_column_at(array, token, head, column);
    bool at_once = rsp_moves_at_once(array, at, column), wide = array->type == RSP_F32;
    if (at_once && wide) rsp_move_word(vector.at, at), rsp_move_word(vector.at + 4, at + 16);
    if (at_once && !wide) rsp_move_word(halves, at);
    for (int i = 0; i < RSP_VECTOR_WIDTH && !at_once; i++) {
        if (column + i < array->width && wide) vector.at[i] = ((const float *)at)[i];
        if (column + i < array->width && !wide) halves[i] = ((const uint16_t *)at)[i];
    }
    if (!wide) rsp_widen(vector.at, halves, array->type, RSP_VECTOR_WIDTH);
    return vector;
}

/* Columns past the array's width are dropped. */
RSP_INLINE void rsp_store(const rsp_array *array, int64_t token, int head, int column,
                          rsp_row_vector values) {
    __attribute__((aligned(16))) rsp_row_vector vector = values;
    __attribute__((aligned(16))) uint16_t halves[RSP_VECTOR_WIDTH] = {0};
    char *at = rsp_column_at(array, token, head, column);
    bool at_once = rsp_moves_at_once(array, at, column), wide = array->type == RSP_F32;
    if (!wide) rsp_narrow(halves, array->type, vector.at, RSP_VECTOR_WIDTH);
    if (at_once && wide) rsp_move_word(at, vector.at), rsp_move_word(at + 16, vector.at + 4);
    if (at_once && !wide) rsp_move_word(at, halves);
    for (int i = 0; i < RSP_VECTOR_WIDTH && !at_once; i++) {
        if (column + i < array->width && wide) ((float *)at)[i] = vector.at[i];
        if (column + i < array->width && !wide) ((uint16_t *)at)[i] = halves[i];
    }
}

RSP_INLINE rsp_row_vector rsp_scaled(rsp_row_vector vector, float factor) {
    for (int i = 0; i < RSP_VECTOR_WIDTH; i++) vector.at[i] *= factor;
    return vector;
}

RSP_INLINE rsp_row_vector rsp_plus(rsp_row_vector sum, rsp_row_vector vector, float factor) {
    for (int i = 0; i < RSP_VECTOR_WIDTH; i++) sum.at[i] += vector.at[i] * factor;
    return sum;
}

RSP_INLINE float rsp_dot(rsp_row_vector a, rsp_row_vector b) {
    float sum = 0;
    for (int i = 0; i < RSP_VECTOR_WIDTH; i++) sum += a.at[i] * b.at[i];
    return sum;
}

RSP_INLINE float *rsp_statistics_at(const rsp_row_job *job, int64_t token, int head) {
    return (float *)rsp_array_at(&job->statistics, token, head);
}

RSP_INLINE float *rsp_lse_at(const rsp_row_job *job, int64_t token, int head) {
    uint32_t period = (uint32_t)job->lse_period, entry = period ? (uint32_t)token / period : 0;
    return (float *)rsp_array_at(&job->lse, token + (int64_t)entry * period * (job->lse.heads - 1), head);
}

RSP_INLINE void rsp_gather_item(const rsp_row_job *job, int64_t token, int head, int column) {
    int32_t row = rsp_link_of(&job->map, token).row;
    int source = job->head_group ? (head + job->head_shift) / job->head_group : head;
    rsp_row_vector vector = {{0}};
    if (row >= 0) vector = rsp_load(&job->from, row, source, column);
    rsp_store(&job->to, token, head, column, vector);
}

RSP_INLINE void rsp_add_item(const rsp_row_job *job, int64_t token, int head, int column) {
    rsp_row_link link = rsp_link_of(&job->map, token);
    if (!link.is_first) return;
    int group = job->head_group ? job->head_group : 1, first = head * group - job->head_shift;
    rsp_row_vector sum = rsp_load(&job->to, link.row, head, column);
    for (int64_t staged = token; staged >= 0; staged = rsp_link_of(&job->map, staged).next)
        for (int h = first < 0 ? 0 : first; h < first + group && h < job->from.heads; h++)
            sum = rsp_plus(sum, rsp_load(&job->from, staged, h, column), 1);
    rsp_store(&job->to, link.row, head, column, sum);
}

/* All of a row's items read its statistics, so those change in a job of their own, after the sums. */
RSP_INLINE void rsp_merge_item(const rsp_row_job *job, int64_t token, int head, int column, bool sums) {
    rsp_row_link link = rsp_link_of(&job->map, token);
    if (!link.is_first) return;
    float *statistics = rsp_statistics_at(job, link.row, head);
    bool is_first = statistics[1] == 0;
    float top = is_first ? -INFINITY : statistics[0];
    for (int64_t staged = token; staged >= 0; staged = rsp_link_of(&job->map, staged).next)
        top = fmaxf(top, *rsp_lse_at(job, staged, head) * (float)M_LOG2E);
    float rescale = is_first ? 0 : exp2f(statistics[0] - top), total = statistics[1] * rescale;
    rsp_row_vector sum = {{0}};
    if (sums && !is_first) sum = rsp_scaled(rsp_load(&job->to, link.row, head, column), rescale);
    for (int64_t staged = token; staged >= 0; staged = rsp_link_of(&job->map, staged).next) {
        float weight = exp2f(*rsp_lse_at(job, staged, head) * (float)M_LOG2E - top);
        total += weight;
        if (sums) sum = rsp_plus(sum, rsp_load(&job->from, staged, head, column), weight);
    }
    if (sums)
        rsp_store(&job->to, link.row, head, column, sum);
    else
        statistics[0] = top, statistics[1] = total;
}

RSP_INLINE void rsp_finish_item(const rsp_row_job *job, int64_t token, int head, int column) {
    const float *statistics = rsp_statistics_at(job, token, head);
    float total = statistics[1];
    rsp_store(&job->to, token, head, column,
              rsp_scaled(rsp_load(&job->from, token, head, column), total == 0 ? 0 : 1 / total));
    if (column == 0) *rsp_lse_at(job, token, head) = statistics[0] * (float)M_LN2 + logf(total);
}

/* The sink goes to units of log 2 and back, as in a kernel, so exact mode's bits do not tell which of the two
 * wrote it. */
RSP_INLINE void rsp_finish_unvisited_item(const rsp_row_job *job, int64_t token, int head, int column) {
    const rsp_row_vector zeros = {{0}};
    if (job->visits[token].first != RSP_NEVER_VISITED) return;
    rsp_store(&job->to, token, head, column, zeros);
    if (column == 0)
        *rsp_lse_at(job, token, head) =
            job->sinks ? fmaf(job->sinks[head] * (float)M_LOG2E, (float)M_LN2, 0) : -INFINITY;
}

RSP_INLINE void rsp_gather_lse_item(const rsp_row_job *job, int64_t token, int head) {
    int32_t row = rsp_link_of(&job->map, token).row;
    *rsp_lse_at(job, token, head) = row < 0 ? 0 : *rsp_statistics_at(job, row, head);
}

RSP_INLINE void rsp_prepare_item(const rsp_row_job *job, int64_t token, int head) {
    float delta = 0, *statistics = rsp_statistics_at(job, token, head);
    for (int column = 0; column < job->from.width; column += RSP_VECTOR_WIDTH)
        delta += rsp_dot(rsp_load(&job->to, token, head, column), rsp_load(&job->from, token, head, column));
    if (job->d_lse.data) delta -= *(const float *)rsp_array_at(&job->d_lse, token, head);
    statistics[0] = *rsp_lse_at(job, token, head), statistics[1] = delta;
}

/* A sink is a key whose value is 0, so its score's gradient is its weight times -delta. */
RSP_INLINE void rsp_sink_share_item(const rsp_row_job *job, int64_t share, int head) {
    int64_t token = share * RSP_TOKENS_PER_PARTIAL_SUM, end = token + RSP_TOKENS_PER_PARTIAL_SUM;
    float sum = 0, sink = job->sinks[head];
    for (; token < end && token < job->statistics.tokens && sink != -INFINITY; token++) {
        const float *statistics = rsp_statistics_at(job, token, head);
        sum -= expf(sink - statistics[0]) * statistics[1];
    }
    *(float *)rsp_array_at(&job->to, share, head) = sum;
}

RSP_INLINE void rsp_sum_tokens_item(const rsp_row_job *job, int head) {
    float sum = 0;
    for (int64_t token = 0; token < job->from.tokens; token++)
        sum += *(const float *)rsp_array_at(&job->from, token, head);
    *(float *)rsp_array_at(&job->to, 0, head) = sum;
}

/* cuDNN wants the output only to work delta out again. The all-to-all sends delta, which is smaller, and this
 * leads back to it. The square of a small bf16 gradient is below fp32's range, so the length is a double. */
RSP_INLINE void rsp_stand_in_item(const rsp_row_job *job, int64_t token, int head) {
    double length = 0;
    for (int column = 0; column < job->from.width; column += RSP_VECTOR_WIDTH) {
        rsp_row_vector vector = rsp_load(&job->from, token, head, column);
        for (int i = 0; i < RSP_VECTOR_WIDTH; i++) length += (double)vector.at[i] * vector.at[i];
    }
    double factor = length == 0 ? 0 : rsp_statistics_at(job, token, head)[1] / length;
    for (int column = 0; column < job->from.width; column += RSP_VECTOR_WIDTH) {
        rsp_row_vector vector = rsp_load(&job->from, token, head, column);
        for (int i = 0; i < RSP_VECTOR_WIDTH; i++) vector.at[i] = (float)(vector.at[i] * factor);
        rsp_store(&job->to, token, head, column, vector);
    }
}

/* `op` is the job's. It comes apart so that a kernel can make it a constant. */
RSP_INLINE void rsp_do_item(rsp_row_op op, const rsp_row_job *job, int64_t token, int item) {
    int head = item / job->vectors, column = item % job->vectors * RSP_VECTOR_WIDTH;
    const rsp_row_vector zeros = {{0}};
    switch (op) {
    case RSP_ROWS_CLEAR: rsp_store(&job->to, token, head, column, zeros); break;
    case RSP_ROWS_GATHER: rsp_gather_item(job, token, head, column); break;
    case RSP_ROWS_ADD: rsp_add_item(job, token, head, column); break;
    case RSP_ROWS_MERGE_SUMS: rsp_merge_item(job, token, head, column, true); break;
    case RSP_ROWS_FINISH: rsp_finish_item(job, token, head, column); break;
    case RSP_ROWS_FINISH_UNVISITED: rsp_finish_unvisited_item(job, token, head, column); break;
    case RSP_ROWS_SINK_PARTIAL_SUMS: rsp_sink_share_item(job, token, head); break;
    case RSP_ROWS_SUM_TOKENS: rsp_sum_tokens_item(job, head); break;
    case RSP_ROWS_MERGE_STATISTICS: rsp_merge_item(job, token, head, 0, false); break;
    case RSP_ROWS_GATHER_LSE: rsp_gather_lse_item(job, token, head); break;
    case RSP_ROWS_PREPARE: rsp_prepare_item(job, token, head); break;
    default: rsp_stand_in_item(job, token, head);
    }
}

RSP_BEGIN_DECLARATIONS

/* Queues a job that has items. */
cudaError_t rsp_launch_rows(cudaStream_t stream, const rsp_row_job *job);

RSP_END_DECLARATIONS
#endif
