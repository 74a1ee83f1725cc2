/* Declares the search for tokens that the data teaches a model to stop at, such as a chat's end of turn. */
#ifndef APP_CHECKPOINT_STOP_TOKENS_H
#define APP_CHECKPOINT_STOP_TOKENS_H

#include "formats/json.h"
#include "packing/dataset.h"
#include "tokenizer/tokenizer.h"

#define STOPS_SETTING "eos_token_id"

/* NULL for a file that the model lacks. */
typedef struct model_settings {
    json *config, *generation, *tokenizer, *tokenizer_config;
} model_settings;

/* Fills an empty list with the model's stop tokens and then the new ones, unless none is new. */
rsp_status find_stop_tokens(model_settings model, const dataset *data, int64_t vocabulary, int32_list *stops);

#endif
