/* The files that make up a Hugging Face model, for those who download, read or write one. */
#ifndef APP_IO_MODEL_FILES_H
#define APP_IO_MODEL_FILES_H

#include "io/json.h"

#define CONFIG_FILE "config.json"
#define GENERATION_FILE "generation_config.json"
#define TOKENIZER_FILE "tokenizer.json"
#define TOKENIZER_CONFIG_FILE "tokenizer_config.json"
#define TEMPLATES_FOLDER "additional_chat_templates"
#define WEIGHTS_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

/* All that transformers may read for a tokenizer, ended by NULL. A model has only some. */
extern const char *const TOKENIZER_FILES[];

typedef struct shard_index {
    RSP_LIST(const char *) shards; /* each once; names of files in the index's folder */
    json_object *shard_of_tensor;
    json_object *root;
} shard_index;

/* Free `index`, also after a failure. */
rsp_status shard_index_read(const char *path, shard_index *index);
void shard_index_free(shard_index *index);

#endif
