/* A Hugging Face model folder's weights, by name. */
#ifndef APP_IO_MODEL_FOLDER_H
#define APP_IO_MODEL_FOLDER_H

#include "io/safetensors.h"

typedef struct weights weights; /* read-only once open: threads may share it */

/* Opens model.safetensors, or every shard that model.safetensors.index.json names. */
rsp_status weights_open(const char *folder, weights **opened);
rsp_status weights_open_file(const char *path, weights **opened); /* or an index */
void weights_close(weights *opened);

int64_t weights_count(const weights *opened);
const stored_tensor *weights_at(const weights *opened, int64_t index);
const stored_tensor *weights_find(const weights *opened, const char *name); /* NULL if absent */

#endif
