/* The training loop, as each rank runs it. */
#ifndef APP_TRAIN_LOOP_H
#define APP_TRAIN_LOOP_H

#include "train/optimizer.h"

#define MODEL_FOLDER "model"

/* Read-only, and shared by the ranks of a process. */
typedef struct training {
    learner_settings learner;
    optimizer_settings optimizer;
    packing packing;
    const dataset *data;
    const char *source_folder, *out;
    int save_type;                           /* a type, or AS_STORED */
    const char *gradients_path, *trace_path; /* may be NULL */
} training;

/* An rsp_rank_body whose context is a `training`. */
rsp_status train_rank(rsp_group *group, void *context);

#endif
