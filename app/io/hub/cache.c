#include "io/hub/cache.h"

#include <unistd.h>

#include "io/hub/blob.h"
#include "io/model_files.h"
#include "io/text.h"

/* Reading */

rsp_status snapshot_set_commit(snapshot *s, const char *commit) {
    snprintf(s->commit, sizeof s->commit, "%.*s", (int)strcspn(commit, "\n"), commit);
    return path_format(s->folder, "%s/snapshots/%s", s->root, s->commit);
}

rsp_status snapshot_of_branch(const char *cache, const char *model, snapshot *found) {
    const char *slash = strchr(model, '/');
    char path[PATH_MAX];
    *found = (snapshot){0};
    RSP_TRY(
        slash ? path_format(found->root, "%s/models--%.*s--%s", cache, (int)(slash - model), model, slash + 1)
              : path_format(found->root, "%s/models--%s", cache, model));
    RSP_TRY(path_join(path, found->root, "refs/" HUB_BRANCH));
    byte_list text = {0};
    bool is_named =
        path_exists(path) && text_read_file(path, &text) == RSP_OK && path_is_plain_name(text.items);
    rsp_status status = is_named ? snapshot_set_commit(found, text.items) : RSP_OK;
    free(text.items);
    return status;
}

bool snapshot_has(const snapshot *s, const char *name) { return s->commit[0] && folder_has(s->folder, name); }

static rsp_status note_weights(void *found, const char *folder, const char *name) {
    (void)folder;
    *(bool *)found |= string_ends_with(name, ".safetensors") || string_ends_with(name, ".bin");
    return RSP_OK;
}

bool snapshot_has_weights(const snapshot *s) {
    bool found = false;
    return snapshot_has(s, "") && folder_visit(s->folder, note_weights, &found) == RSP_OK && found;
}

static rsp_status absence_path(char path[PATH_MAX], const snapshot *s, const char *name) {
    return path_format(path, "%s/.no_exist/%s/%s", s->root, s->commit, name);
}

bool snapshot_knows(const snapshot *s, const char *name) {
    char path[PATH_MAX];
    return snapshot_has(s, name) || (absence_path(path, s, name) == RSP_OK && path_exists(path));
}

rsp_status snapshot_check_listed(const snapshot *s, const char *name) {
    char path[PATH_MAX];
    json *tree;
    size_t length = strlen(name);
    rsp_status status = RSP_OK;
    RSP_TRY(path_format(path, "%s/trees/%s.json", s->root, s->commit));
    if (!path_exists(path) || json_read_file(path, &tree) != RSP_OK) return RSP_OK;
    JSON_EACH (json_get(tree, "files"), file) {
        bool is_meant = string_starts_with(file.key, name) && (!file.key[length] || file.key[length] == '/');
        if (status == RSP_OK && file.value && is_meant && !snapshot_has(s, file.key))
            status = RSP_FAIL(RSP_INVALID, "the cached copy lacks %.200s", file.key);
    }
    json_free(tree);
    return status;
}

/* Writing */

static rsp_status start_draft(char draft[PATH_MAX], const char *path) {
    RSP_TRY(folder_make_parent(path));
    return path_private(draft, path);
}

static rsp_status store_text(const char *path, const char *text) {
    char draft[PATH_MAX];
    RSP_TRY(start_draft(draft, path));
    RSP_TRY(file_write(draft, (byte_span){text, (int64_t)strlen(text)}));
    return file_rename(path, draft);
}

rsp_status snapshot_move_branch(const snapshot *s) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, s->root, "refs/" HUB_BRANCH));
    return store_text(path, s->commit);
}

rsp_status snapshot_add(const snapshot *s, hub_client *client, const remote_file *file) {
    char path[PATH_MAX], draft[PATH_MAX], blob[PATH_MAX];
    RSP_TRY(path_format(blob, "%s/blobs/%s", s->root, file->etag));
    RSP_TRY(blob_store(client, file, blob));
    RSP_TRY(path_format(blob, "%s../../blobs/%s", strchr(file->name, '/') ? "../" : "", file->etag));
    RSP_TRY(path_join(path, s->folder, file->name));
    RSP_TRY(start_draft(draft, path));
    return symlink(blob, draft) == 0 ? file_rename(path, draft) : FILE_FAIL("create the link", path);
}

void snapshot_note_absence(const snapshot *s, const char *name) {
    char path[PATH_MAX];
    if (absence_path(path, s, name) == RSP_OK) store_text(path, "");
}
