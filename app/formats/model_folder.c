/* Finds the files of a Hugging Face model's folder, and opens its weights. */
#include "formats/model_folder.h"

#include <libgen.h>
#include <sys/stat.h>

#include "os/file.h"

bool folder_has_tokenizer(const char *folder) {
    return folder_has(folder, TOKENIZER_FILE) || folder_has(folder, VOCABULARY_FILE) ||
           folder_has(folder, "tokenizer.model");
}

rsp_status folder_read_json(const char *folder, const char *name, json **root) {
    struct stat about;
    *root = NULL;
    const char *path = PATH_IN(folder, name);
    return lstat(path, &about) == 0 ? json_read_file(path, root) : RSP_OK; /* a broken link fails */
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

static int compare_names(const void *left, const void *right) {
    return strcmp(((const stored_tensor *)left)->name, ((const stored_tensor *)right)->name);
}

static rsp_status add_file(weights *all, const char *path) {
    RSP_TRY(RSP_PUSH(all->files, (safetensors_file){0}));
    safetensors_file *file = &all->files.items[all->files.count - 1];
    RSP_TRY(safetensors_open(path, file));
    for (int64_t i = 0; i < file->tensors.count; i++) RSP_TRY(RSP_PUSH(all->tensors, file->tensors.items[i]));
    return RSP_OK;
}

static rsp_status sort_tensors(weights *all, const char *place) {
    stored_tensor *tensors = all->tensors.items;
    if (!tensors) return RSP_FAIL(RSP_INVALID, "the weights in %s hold no tensor", place);
    qsort(tensors, (size_t)all->tensors.count, sizeof *tensors, compare_names);
    for (int64_t i = 1; i < all->tensors.count; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return RSP_FAIL(RSP_INVALID, "tensor %.200s is in both %s and %s; are they shards of one model?",
                            tensors[i].name, tensors[i - 1].path, tensors[i].path);
    return RSP_OK;
}

static rsp_status open_shards(weights *all, const char *folder, const shard_index *index) {
    for (int64_t i = 0; i < index->shards.count; i++) {
        RSP_TRY(add_file(all, PATH_IN(folder, index->shards.items[i])));
    }
    RSP_TRY(sort_tensors(all, folder));
    JSON_EACH (index->shard_of_tensor, member) {
        if (!weights_find(all, member.key))
            return RSP_FAIL(RSP_INVALID, "%s/%s lacks tensor %.200s, which the index puts there", folder,
                            json_as_text(member.value).bytes, member.key);
    }
    return RSP_OK;
}

rsp_status weights_open_file(const char *path, weights *all) {
    shard_index index;
    *all = (weights){0};
    if (!names_an_index(path)) {
        RSP_TRY(add_file(all, path));
        return sort_tensors(all, path);
    }
    rsp_status status = shard_index_read(path, &index);
    if (status == RSP_OK) status = open_shards(all, dirname(PATH("%s", path)), &index);
    shard_index_free(&index);
    return status;
}

rsp_status weights_open(const char *folder, weights *all) {
    const char *path = PATH_IN(folder, folder_has(folder, WEIGHTS_FILE) ? WEIGHTS_FILE : INDEX_FILE);
    *all = (weights){0};
    if (path_exists(path)) return weights_open_file(path, all);
    return RSP_FAIL(
        RSP_INVALID,
        "%s has neither " WEIGHTS_FILE " nor " INDEX_FILE "; download the weights, or convert "
        "those of another format with transformers' save_pretrained. To train from none, give --init random",
        folder);
}

void weights_close(weights *all) {
    for (int64_t i = 0; i < all->files.count; i++) safetensors_close(&all->files.items[i]);
    free(all->files.items);
    free(all->tensors.items);
}

const stored_tensor *weights_find(const weights *all, const char *name) {
    stored_tensor wanted = {.name = name};
    return bsearch(&wanted, all->tensors.items, (size_t)all->tensors.count, sizeof wanted, compare_names);
}
