/* The tokens that the data teaches a model to end with, such as a chat template's end of turn. */
#ifndef APP_TRAIN_STOP_TOKENS_H
#define APP_TRAIN_STOP_TOKENS_H

#include "io/model_description.h"
#include "rows/inventory.h"

/* Finds them in a sample of each source, and adds them to the model's. */
rsp_status add_stop_tokens(model_description *model, const inventory *data, int64_t vocabulary);

#endif
