#include "io/model_update.h"

#include "io/durable.h"
#include "io/message.h"
#include "io/model_files.h"

static rsp_status move_in(const char *folder, const char *draft, const char *name) {
    char to[PATH_MAX], from[PATH_MAX];
    RSP_TRY(path_join(to, folder, name));
    RSP_TRY(path_join(from, draft, name));
    RSP_TRY(folder_make_parent(to));
    return path_replace(to, from);
}

static rsp_status update_side_file(const side_file *file, const char *folder, const char *draft) {
    char path[PATH_MAX];
    byte_list old = {0};
    RSP_TRY(path_join(path, folder, file->name));
    if (!path_exists(path)) return move_in(folder, draft, file->name);
    rsp_status status = side_file_read(path, &old);
    uint64_t hash = side_file_hash(&old);
    free(old.items);
    if (status != RSP_OK || hash == side_file_hash(&file->content)) return status;
    if (hash == file->source_hash) return move_in(folder, draft, file->name);
    message_print("note: %s has been edited, and stays as it is", path);
    return RSP_OK;
}

/* Whether the configs differ in no more than saving may change. */
static bool is_unedited(const char *path, const char *new_path) {
    static const char *const DERIVED[] = {"dtype", "torch_dtype"};
    json *configs[2] = {0};
    bool equal =
        json_read_file(path, &configs[0]) == RSP_OK && json_read_file(new_path, &configs[1]) == RSP_OK;
    for (int64_t i = 0; equal && i < 2 * RSP_COUNT(DERIVED); i++) json_remove(configs[i % 2], DERIVED[i / 2]);
    equal = equal && json_equal(configs[0], configs[1]);
    json_free(configs[0]), json_free(configs[1]);
    return equal;
}

/* The config has to describe the weights, so another one is kept beside it. */
static rsp_status update_config(const char *folder, const char *draft) {
    char path[PATH_MAX], new_path[PATH_MAX], wanted[PATH_MAX], aside[PATH_MAX];
    RSP_TRY(path_join(path, folder, CONFIG_FILE));
    RSP_TRY(path_join(new_path, draft, CONFIG_FILE));
    if (path_exists(path) && !is_unedited(path, new_path)) {
        RSP_TRY(path_join(wanted, folder, "earlier-" CONFIG_FILE));
        RSP_TRY(path_choose_unused(aside, wanted));
        RSP_TRY(file_copy(aside, path));
        message_print("note: %s was not this run's config, and is kept as %s", path, aside);
    }
    return move_in(folder, draft, CONFIG_FILE);
}

rsp_status model_update(const model_description *d, const char *folder, const char *draft) {
    for (int64_t i = 0; i < d->files.count; i++) RSP_TRY(update_side_file(&d->files.items[i], folder, draft));
    RSP_TRY(update_config(folder, draft));
    return move_in(folder, draft, WEIGHTS_FILE);
}
