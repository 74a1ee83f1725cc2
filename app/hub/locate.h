/* Declares where the parts of a model are. As in transformers, a folder or repository may hold an adapter,
 * beside its base model's weights or with that model's name. */
#ifndef APP_HUB_LOCATE_H
#define APP_HUB_LOCATE_H

#include <stdbool.h>

#include "base/status.h"

/* Which of a model's files the caller will read. Those that the model lacks are no error here. */
enum {
    HUB_CONFIG = 1,    /* config.json, generation_config.json and an adapter's config */
    HUB_TOKENIZER = 2, /* tokenizer.json and the files that go with it */
    HUB_TEMPLATES = 4, /* the chat templates beside the default one */
    HUB_WEIGHTS = 8,   /* model.safetensors, or its index and shards */
    HUB_ADAPTER = 16,  /* an adapter's weights */
};

typedef struct hub_model hub_model;

typedef struct model_location {
    const char *base;      /* the folder of the config, the generation config and the weights */
    const char *tokenizer; /* and of the chat templates */
    const char *adapter;   /* NULL if there is none to apply */
    hub_model *named, *named_by_adapter;
    int files;
} model_location;

/* Fetches all of `files` but weights, so that a model can be refused before those are downloaded. An adapter
 * is applied with HUB_ADAPTER among them. Free `at`, also after a failure. */
rsp_status model_locate(const char *name, int files, model_location *at);
rsp_status model_fetch_rest(model_location *at);
void model_location_free(model_location *at);

#endif
