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

rsp_status folder_read_json(const char *folder, const char *name, json **root) {
    char path[PATH_MAX];
    struct stat about;
    *root = NULL;
    RSP_TRY(path_join(path, folder, name));
    return lstat(path, &about) == 0 ? json_read_file(path, root) : RSP_OK; /* a broken link is no absence */
}

rsp_status weights_name_read(json *config, const char **name) {
    json *given = json_get(config, WEIGHTS_SETTING);
    *name = json_as_text(given).bytes;
    if (!given || (*name && path_is_plain_name(*name) &&
                   (string_ends_with(*name, ".safetensors") || names_an_index(*name))))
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
    if (!json_is_object(index->shard_of_tensor))
        return RSP_FAIL(RSP_INVALID, "%s has no weight_map; copy or download it again", path);
    JSON_EACH (index->shard_of_tensor, member) {
        const char *shard = json_as_text(member.value).bytes;
        if (!shard || !path_is_plain_name(shard))
            return RSP_FAIL(RSP_INVALID, "%s puts %.200s in %.200s; a shard must be a file beside the index",
                            path, member.key, json_show(member.value));
        if (!is_listed(index, shard)) RSP_TRY(RSP_PUSH(index->shards, shard));
    }
    return RSP_OK;
}

void shard_index_free(shard_index *index) {
    json_free(index->root);
    free(index->shards.items);
}
