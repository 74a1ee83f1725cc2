/* What a training run is to do, and what a rank holds while it does. */
#ifndef APP_TRAIN_TRAINING_H
#define APP_TRAIN_TRAINING_H

#include "io/model_description.h"
#include "train/checkpoint_folder.h"
#include "train/learner.h"
#include "train/optimizer.h"
#include "train/source_model.h"

#define MODEL_FOLDER "model"
#define SETTINGS_FILE "settings.json"

/* In steps. 0 is never, or for `keep`, all. */
typedef struct routine {
    int64_t save_every, keep, eval_every;
    double save_minutes;   /* without `save_every` */
    double progress_every; /* in seconds */
    bool skips_bad_steps;
} routine;

/* Read-only, and shared by the ranks of a process. */
typedef struct training {
    const source_model *source;
    learner_settings learner;
    optimizer_settings optimizer;
    const inventory *data;
    const inventory *eval_data; /* may be NULL */
    runner_settings eval_rows;
    routine routine;
    bool has_ref_logprobs; /* in every record */

    const char *out;
    int save_type;                           /* a type, or AS_STORED */
    const char *gradients_path, *trace_path; /* may be NULL */
    bool resumes;                            /* what is in `out` is this run's own */
    const checkpoint *start;                 /* other ranks than 0 know only its step */
    bool had_settings;                       /* before this start; they may be a file of the user's */
    bool only_converts;                   /* the finished model, which no checkpoint holds, to `save_type` */
    const model_description *description; /* for rank 0 */
    json *settings;                       /* for rank 0 */
} training;

/* What a checkpoint holds. */
typedef struct training_state {
    int64_t step; /* the last that is done */
    learner learner;
    optimizer optimizer;
    data_position *positions; /* after that step */
} training_state;

#endif
