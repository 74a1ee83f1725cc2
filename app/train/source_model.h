/* The model that a run starts from: found, opened and checked once in each process. */
#ifndef APP_TRAIN_SOURCE_MODEL_H
#define APP_TRAIN_SOURCE_MODEL_H

#include "launch/launch.h"
#include "model/first_weights.h"
#include "model/rope_change.h"

typedef struct model_request {
    const char *name; /* a folder or a hub name; for random weights, also a config's file */
    int files;        /* what else to fetch */
    bool is_random, no_adapter;
    int64_t seed;
    rope_change rope;
    int64_t positions; /* that a change of RoPE is to allow */
} model_request;

typedef struct source_model {
    char *folder;      /* of the tokenizer and the chat templates */
    char *base_folder; /* of the configs and the weights; another only for an adapter that names its base
                          model */
    json *config_json; /* config.json, with the changes */
    model_config config;
    int64_t own_positions; /* before the changes */
    parameters parameters;
    weights *stored;
    adapter adapter;
    first_weights weights;
    uint64_t fingerprint; /* of a sample of each loaded tensor, which tells one model from another; else 0 */
} source_model;

/* Collective over the launch's processes. Close `model`, also after a failure. */
rsp_status source_model_open(const launch *l, const model_request *wanted, source_model *model);
void source_model_close(source_model *model);

/* Refuses positions that the model has no embedding for. `flag` would lower them. */
rsp_status source_model_check_length(const source_model *model, int64_t tokens, const char *flag);

#endif
