/* From what the user wrote after --model to a folder on disk. */
#ifndef APP_IO_HUB_H
#define APP_IO_HUB_H

#include "base/status.h"

/* Which of a model's files the caller will read. Those that the model lacks are no error here. */
enum {
    HUB_CONFIG = 1,    /* config.json, generation_config.json and an adapter's config */
    HUB_TOKENIZER = 2, /* tokenizer.json and the files that go with it */
    HUB_TEMPLATES = 4, /* the chat templates beside the default one */
    HUB_WEIGHTS = 8,   /* model.safetensors, or its index and shards */
    HUB_ADAPTER = 16,  /* an adapter's weights */
};

/* A folder, or one commit of a model on the hub, whose files are brought into the standard cache. */
typedef struct hub_model hub_model;

/* `files` are all that may be fetched later: when the hub is busy, a cached commit that has them is taken.
 * Close `*opened`, also after a failure. */
rsp_status hub_open(const char *model, int files, hub_model **opened);
void hub_close(hub_model *hub);

const char *hub_folder(const hub_model *hub);
rsp_status hub_fetch(hub_model *hub, int files);

/* After the last fetch. Makes this the commit that is used offline, unless the one before has more. */
rsp_status hub_finish(hub_model *hub);

#endif
