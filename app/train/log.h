/* What rank 0 tells of a run: settings.json, a line of metrics.jsonl for each step, and progress on standard
 * error. */
#ifndef APP_TRAIN_LOG_H
#define APP_TRAIN_LOG_H

#include <stdio.h>

#include "train/evaluation.h"
#include "train/training.h"

typedef struct run_log {
    const training *run;
    char path[PATH_MAX];
    FILE *stream;
    double opened_at, printed_at;
} run_log;

typedef struct step_report {
    int64_t step;
    step_result result;
    bool is_skipped; /* for a loss or gradient that is not finite */
    double rate, seconds;
    double waiting;              /* the ranks' mean share of the step spent waiting for each other */
    evaluation_result evaluated; /* without targets if there was none */
} step_report;

/* A run that resumes gets the metrics of its checkpoint back, and loses what was left unfinished. */
rsp_status log_open(run_log *log, const training *run);
void log_close(run_log *log);

rsp_status log_step(run_log *log, const step_report *report);

/* Tells how far `task` has come, if nothing has been told for a while. */
void log_progress(run_log *log, int64_t step, const char *task, double share);

#endif
