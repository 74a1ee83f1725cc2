/* The model that a run starts from: found, opened and checked once in each process. */
#ifndef APP_TRAIN_SOURCE_MODEL_H
#define APP_TRAIN_SOURCE_MODEL_H

#include "model/parameters.h"
#include "train/launch.h"

typedef struct source_model {
    char *folder;
    model_config config;
    weights *weights;
    int64_t parameter_count;
} source_model;

/* Collective over the launch's processes. `files` is what else to fetch. Close `model`, also after a failure.
 */
rsp_status source_model_open(const launch *l, const char *name, int files, source_model *model);
void source_model_close(source_model *model);

#endif
