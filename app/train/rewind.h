#ifndef APP_TRAIN_REWIND_H
#define APP_TRAIN_REWIND_H

#include "train/training.h"

/* For rank 0. Puts the run's folder back to the step that the run starts from, and gives it the settings. */
rsp_status rewind_to_start(const training *run);

/* For rank 0. Removes what a killed run had half written, or had not yet removed. */
rsp_status remove_run_drafts(const char *out);

#endif
