/* Replacing the model that a run saved earlier, in a folder where its user may have added or edited files. */
#ifndef APP_IO_MODEL_UPDATE_H
#define APP_IO_MODEL_UPDATE_H

#include "io/model_description.h"

/* Moves the files from `draft`, where they were written from `d`. What is the user's stays. The weights come
 * last. */
rsp_status model_update(const model_description *d, const char *folder, const char *draft);

#endif
