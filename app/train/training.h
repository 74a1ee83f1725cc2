/* Declares a training run: its loop (loop.c), and what rank 0 reports of it (log.c). */
#ifndef APP_TRAIN_TRAINING_H
#define APP_TRAIN_TRAINING_H

#include <stdio.h>

#include "checkpoint/save.h"

/* Read-only during the run, and shared by the ranks of a process. */
typedef struct training {
    const options *given;
    run_folder folder;
    engine_settings engine;
    dataset eval_data; /* without sources if there is no evaluation */
    runner_settings eval_rows;
    bool has_ref_logprobs; /* in every record */
} training;

/* An rsp_rank_body whose context is a `training`. */
rsp_status train_rank(rsp_group *group, void *context);

typedef struct step_report {
    int64_t step;
    step_result result;
    bool is_skipped; /* because the loss or a gradient is not finite */
    double rate, seconds;
    double waiting; /* the ranks' mean share of the step spent waiting for each other */
    double eval_loss;
    int64_t eval_targets; /* 0 if there was no evaluation */
} step_report;

typedef struct run_log {
    const training *run;
    char path[PATH_MAX];
    FILE *stream;
    double opened_at, printed_at;
} run_log;

rsp_status log_open(run_log *log, const training *run);
rsp_status log_step(run_log *log, const step_report *report);
void log_close(run_log *log);

/* Tells how far `task` has come, if nothing has been printed for a while. */
void log_progress(run_log *log, int64_t step, const char *task, double share);

#endif
