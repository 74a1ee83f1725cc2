#include "io/model_files.h"

#include <sys/stat.h>

/* The vocabulary comes last, so that a download that has it has all that changes its meaning. */
const char *const TOKENIZER_FILES[] = {
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    TEMPLATE_FILE,
    "chat_template.json",
    "tokenizer.model",
    "tekken.json",
    TOKENIZER_FILE,
    MERGES_FILE,
    VOCABULARY_FILE,
    NULL,
};

bool folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_join(path, folder, name) == RSP_OK && path_exists(path);
}

bool folder_has_tokenizer(const char *folder) {
    return folder_has(folder, TOKENIZER_FILE) || folder_has(folder, VOCABULARY_FILE) ||
           folder_has(folder, "tokenizer.model");
}

rsp_status folder_read_json(const char *folder, const char *name, json_object **root) {
    char path[PATH_MAX];
    struct stat about;
    *root = NULL;
    RSP_TRY(path_join(path, folder, name));
    return lstat(path, &about) == 0 ? json_read_file(path, root) : RSP_OK; /* a broken link is no absence */
}

rsp_status weights_name_read(json_object *config, const char **name) {
    json_object *given = json_get(config, WEIGHTS_SETTING);
    *name = json_as_text(given).bytes;
    if (!given || (*name && path_is_plain_name(*name) &&
                   (path_has_ending(*name, ".safetensors") || names_an_index(*name))))
        return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED,
                    CONFIG_FILE ": " WEIGHTS_SETTING
                                " is %.200s; it must name a safetensors file or index beside the config",
                    json_show(given));
}

static bool is_listed(const shard_index *index, const char *shard) {
    for (int64_t i = index->shards.count - 1; i >= 0; i--)
        if (strcmp(index->shards.items[i], shard) == 0) return true;
    return false;
}

rsp_status shard_index_read(const char *path, shard_index *index) {
    *index = (shard_index){0};
    RSP_TRY(json_read_file(path, &index->root));
    index->shard_of_tensor = json_get(index->root, "weight_map");
    if (!json_object_is_type(index->shard_of_tensor, json_type_object))
        return RSP_FAIL(RSP_INVALID, "%s has no weight_map; copy or download it again", path);
    json_object_object_foreach (index->shard_of_tensor, tensor, value) {
        const char *shard = json_as_text(value).bytes;
        if (!shard || !path_is_plain_name(shard))
            return RSP_FAIL(RSP_INVALID, "%s puts %.200s in %.200s; a shard must be a file beside the index",
                            path, tensor, json_show(value));
        if (!is_listed(index, shard)) RSP_TRY(RSP_PUSH(index->shards, shard));
    }
    return RSP_OK;
}

void shard_index_free(shard_index *index) {
    json_object_put(index->root);
    free(index->shards.items);
}
