/* From what the user wrote after --model to a folder on disk. */
#ifndef APP_IO_HUB_H
#define APP_IO_HUB_H

#include "base/status.h"

/* Which of a model's files the caller will read. Those that the model lacks are no error here. */
enum {
    HUB_CONFIG = 1,    /* config.json and generation_config.json */
    HUB_TOKENIZER = 2, /* tokenizer.json and the files that go with it */
    HUB_WEIGHTS = 4,   /* model.safetensors, or its index and shards */
};

/* `model` is a folder, or a hub name whose files are brought into the standard cache. Free `*folder`. */
rsp_status hub_resolve(const char *model, int files, char **folder);

#endif
