#include "io/model_folder.h"

#include <libgen.h>

#include "io/file.h"
#include "io/model_files.h"

struct weights {
    RSP_LIST(safetensors_file) files;
    RSP_LIST(stored_tensor) tensors; /* of all the files, by name */
};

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

static rsp_status open_file(weights *all, const char *path) {
    RSP_TRY(add_file(all, path));
    return sort_tensors(all, path);
}

static rsp_status open_shards(weights *all, const char *folder, const shard_index *index) {
    for (int64_t i = 0; i < index->shards.count; i++) {
        char path[PATH_MAX];
        RSP_TRY(path_join(path, folder, index->shards.items[i]));
        RSP_TRY(add_file(all, path));
    }
    RSP_TRY(sort_tensors(all, folder));
    JSON_EACH (index->shard_of_tensor, member) {
        if (!weights_find(all, member.key))
            return RSP_FAIL(RSP_INVALID, "%s/%s lacks tensor %.200s, which the index puts there", folder,
                            json_as_text(member.value).bytes, member.key);
    }
    return RSP_OK;
}

static rsp_status open_index(weights *all, const char *path) {
    char folder[PATH_MAX];
    shard_index index;
    RSP_TRY(path_format(folder, "%s", path));
    rsp_status status = shard_index_read(path, &index);
    if (status == RSP_OK) status = open_shards(all, dirname(folder), &index);
    shard_index_free(&index);
    return status;
}

static rsp_status open_folder(weights *all, const char *folder) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, folder, WEIGHTS_FILE));
    if (path_exists(path)) return open_file(all, path);
    RSP_TRY(path_join(path, folder, INDEX_FILE));
    if (!path_exists(path))
        return RSP_FAIL(RSP_INVALID,
                        "%s has neither " WEIGHTS_FILE " nor " INDEX_FILE
                        "; download the weights, or convert "
                        "those of another format with transformers' save_pretrained. To train from none, "
                        "give --init random",
                        folder);
    return open_index(all, path);
}

static rsp_status open_new(rsp_status (*open)(weights *, const char *), const char *path, weights **opened) {
    RSP_TRY(RSP_NEW(*opened, 1));
    rsp_status status = open(*opened, path);
    if (status != RSP_OK) {
        weights_close(*opened);
        *opened = NULL;
    }
    return status;
}

rsp_status weights_open(const char *folder, weights **opened) {
    return open_new(open_folder, folder, opened);
}
rsp_status weights_open_file(const char *path, weights **opened) {
    return open_new(names_an_index(path) ? open_index : open_file, path, opened);
}

void weights_close(weights *opened) {
    if (!opened) return;
    for (int64_t i = 0; i < opened->files.count; i++) safetensors_close(&opened->files.items[i]);
    free(opened->files.items);
    free(opened->tensors.items);
    free(opened);
}

int64_t weights_count(const weights *opened) { return opened->tensors.count; }

const stored_tensor *weights_at(const weights *opened, int64_t index) {
    return &opened->tensors.items[index];
}

const stored_tensor *weights_find(const weights *opened, const char *name) {
    stored_tensor wanted = {.name = name};
    return bsearch(&wanted, opened->tensors.items, (size_t)opened->tensors.count, sizeof wanted,
                   compare_names);
}
