#include "io/model_files.h"

#include "io/file.h"

const char *const TOKENIZER_FILES[] = {
    TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",  "vocab.json",
    "merges.txt",   "tokenizer.model",       "chat_template.jinja",     "chat_template.json", NULL,
};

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
