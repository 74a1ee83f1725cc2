/* The training loop, as each rank runs it. */
#ifndef APP_TRAIN_LOOP_H
#define APP_TRAIN_LOOP_H

#include "train/training.h"

/* An rsp_rank_body whose context is a `training`. */
rsp_status train_rank(rsp_group *group, void *context);

#endif
