/* A Hugging Face model folder: its weights by name, and writing a new one beside the source's other files. */
#ifndef APP_IO_MODEL_FOLDER_H
#define APP_IO_MODEL_FOLDER_H

#include "io/safetensors.h"

typedef struct weights weights; /* read-only once open: threads may share it */

/* Opens model.safetensors, or every shard that model.safetensors.index.json names. */
rsp_status weights_open(const char *folder, weights **opened);
rsp_status weights_open_file(const char *path, weights **opened);
void weights_close(weights *opened);

int64_t weights_count(const weights *opened);
const stored_tensor *weights_at(const weights *opened, int64_t index);
const stored_tensor *weights_find(const weights *opened, const char *name); /* NULL if absent */

/* Writes all but the weights into `folder`: the config with its type set to `type`, and the source's
 * tokenizer and generation files. */
rsp_status model_folder_describe(const char *folder, const char *source, struct json_object *config,
                                 rsp_type type);

#endif
