/* What rank 0 tells of each step: a line of metrics.jsonl, and a line of progress on standard error. */
#ifndef APP_TRAIN_LOG_H
#define APP_TRAIN_LOG_H

#include <limits.h>
#include <stdio.h>

#include "train/learner.h"

#define METRICS_FILE "metrics.jsonl"

typedef struct run_log {
    char path[PATH_MAX];
    FILE *stream;
    int64_t steps;
    double seconds; /* of all steps so far */
    bool has_parts; /* the loss is more than a cross-entropy */
    bool has_kl;
} run_log;

rsp_status log_open(run_log *log, const char *folder, int64_t steps, const rsp_objective *objective,
                    const dataset *data);
void log_close(run_log *log);

/* `waiting` is the ranks' mean share of the step spent waiting for each other. */
rsp_status log_step(run_log *log, int64_t step, const step_result *result, double rate, double seconds,
                    double waiting);

#endif
