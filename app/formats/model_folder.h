/* Declares the files that make up a Hugging Face model, and its weights by name. */
#ifndef APP_FORMATS_MODEL_FOLDER_H
#define APP_FORMATS_MODEL_FOLDER_H

#include "formats/json.h"
#include "formats/safetensors.h"
#include "os/file.h"

#define CONFIG_FILE "config.json"
#define GENERATION_FILE "generation_config.json"
#define TOKENIZER_FILE "tokenizer.json"
#define TOKENIZER_CONFIG_FILE "tokenizer_config.json"
#define SPECIAL_TOKENS_FILE "special_tokens_map.json"
#define ADDED_TOKENS_FILE "added_tokens.json"
#define VOCABULARY_FILE "vocab.json"
#define MERGES_FILE "merges.txt"
#define TEMPLATE_FILE "chat_template.jinja"
#define TEMPLATES_FOLDER "additional_chat_templates"
#define ADAPTER_CONFIG_FILE "adapter_config.json"
#define ADAPTER_WEIGHTS_FILE "adapter_model.safetensors"
#define WEIGHTS_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"

/* Whether the folder has a vocabulary, in any form. */
bool folder_has_tokenizer(const char *folder);

/* A file that is absent gives NULL. */
rsp_status folder_read_json(const char *folder, const char *name, json **root);

/* A config may name the weights' file or index. `*name` then points into the config, and is else NULL. */
#define WEIGHTS_SETTING "transformers_weights"
rsp_status weights_name_read(json *config, const char **name);
static inline bool names_an_index(const char *name) {
    return string_ends_with(name, ".safetensors.index.json");
}

typedef struct shard_index {
    RSP_LIST(const char *) shards; /* each once; names of files in the index's folder */
    json *shard_of_tensor;
    json *root;
} shard_index;

/* Free `index`, also after a failure. */
rsp_status shard_index_read(const char *path, shard_index *index);
void shard_index_free(shard_index *index);

/* Read-only once it is open, so threads may share it. */
typedef struct weights {
    RSP_LIST(safetensors_file) files;
    RSP_LIST(stored_tensor) tensors; /* of all the files, sorted by name */
} weights;

/* These open a folder's weights, or one file or index. Close `all`, also after a failure. */
rsp_status weights_open(const char *folder, weights *all);
rsp_status weights_open_file(const char *path, weights *all);
void weights_close(weights *all);
const stored_tensor *weights_find(const weights *all, const char *name); /* NULL if absent */

#endif
