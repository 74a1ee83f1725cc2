#ifndef APP_TRAIN_REWIND_H
#define APP_TRAIN_REWIND_H

#include "train/training.h"

/* For rank 0. Puts the run's folder back to the step that the run starts from, and gives it the settings. */
rsp_status rewind_to_start(const training *run);

#endif
