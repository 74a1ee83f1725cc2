/* Declares the model that a run starts from, which each process finds, opens and checks once. */
#ifndef APP_MODEL_SOURCE_MODEL_H
#define APP_MODEL_SOURCE_MODEL_H

#include <ringspan/collectives.h>

#include "model/adapter.h"
#include "model/config_json.h"

typedef struct model_request {
    const char *name; /* a folder or a hub name; for random weights, also a config's file */
    int files;        /* what else to fetch */
    bool is_random, no_adapter;
    bool will_train; /* so random weights would take the place of stored ones */
    int64_t seed;
    rope_change rope;
    int64_t positions; /* that a change of RoPE is to allow */
} model_request;

typedef struct source_model {
    char *folder;      /* of the tokenizer and the chat templates */
    char *base_folder; /* of the configs and the weights; differs only for an adapter that names its base */
    json *config_json; /* config.json, with the changes */
    model_config config;
    int64_t own_positions; /* before the changes */
    parameters parameters;
    weights stored;
    adapter adapter;
    adapted_tensor *tensors; /* in the order of the parameters; NULL for random weights */
    int64_t tensor_count, seed;
    uint64_t fingerprint; /* of a sample of each loaded tensor, which tells one model from another; else 0 */
} source_model;

/* Collective over the launch's processes. Close `model`, also after a failure. */
rsp_status source_model_open(rsp_group *group, const model_request *wanted, source_model *model);
void source_model_close(source_model *model);

/* Gives the initial values of any part of a tensor. Threads may call it at once. */
rsp_status source_model_read(const source_model *from, const named_tensor *tensor, rsp_range part,
                             float *values);

/* Refuses positions that the model has no embedding for. `flag` would lower them. */
rsp_status source_model_check_length(const source_model *model, int64_t tokens, const char *flag);

#endif
