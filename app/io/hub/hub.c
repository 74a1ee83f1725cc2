/* Fills huggingface_hub's cache, in which a model is
 *
 *     models--ORG--NAME/blobs/ETAG               a file's bytes
 *                       snapshots/COMMIT/FILE    a link to them; this is the folder that callers get
 *                       .no_exist/COMMIT/FILE    a note that the commit has no such file
 *                       refs/main                the latest commit
 *
 * Everything is written under another name and then renamed. That lets any number of processes download at
 * once without waiting for locks, which do nothing on some cluster file systems. */
#include "io/hub.h"

#include <ctype.h>
#include <unistd.h>

#include "io/hub/blob.h"
#include "io/message.h"
#include "io/model_files.h"
#include "io/text.h"

#define BRANCH "main"

typedef struct repository {
    const char *model;
    hub_settings settings;
    hub_client *client;
    char root[PATH_MAX];
    char commit[HUB_NAME_BYTES]; /* empty until the first reply; all files then come from this one */
} repository;

/* NAME or ORG/NAME, where neither part starts with a dot. */
static bool is_hub_name(const char *model) {
    const char *slash = strchr(model, '/'), *name = slash ? slash + 1 : model;
    for (const char *at = model; *at; at++)
        if (at != slash && !isalnum((uint8_t)*at) && !strchr("-_.", *at)) return false;
    return slash != model && model[0] != '.' && name[0] && name[0] != '.' && !strstr(model, "--");
}

static rsp_status find_root(repository *hub) {
    const char *model = hub->model, *slash = strchr(model, '/');
    if (!slash) return path_format(hub->root, "%s/models--%s", hub->settings.cache, model);
    return path_format(hub->root, "%s/models--%.*s--%s", hub->settings.cache, (int)(slash - model), model,
                       slash + 1);
}

static rsp_status commit_path(char path[PATH_MAX], const repository *hub, const char *area,
                              const char *name) {
    return path_format(path, "%s/%s/%s/%s", hub->root, area, hub->commit, name);
}

static bool holds(const repository *hub, const char *area, const char *name) {
    char path[PATH_MAX];
    return hub->commit[0] && commit_path(path, hub, area, name) == RSP_OK && path_exists(path);
}

/* Writing into the cache */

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

static rsp_status store_blob(repository *hub, const remote_file *file) {
    char path[PATH_MAX];
    RSP_TRY(path_format(path, "%s/blobs/%s", hub->root, file->etag));
    return blob_store(hub->client, file, path);
}

static rsp_status store_link(const repository *hub, const remote_file *file) {
    char path[PATH_MAX], draft[PATH_MAX], blob[PATH_MAX];
    RSP_TRY(commit_path(path, hub, "snapshots", file->name));
    RSP_TRY(path_format(blob, "../../blobs/%s", file->etag));
    RSP_TRY(start_draft(draft, path));
    return symlink(blob, draft) == 0 ? file_rename(path, draft) : FILE_FAIL("create the link", path);
}

/* Fetching */

static rsp_status bring(repository *hub, const char *name) {
    if (holds(hub, "snapshots", name) || holds(hub, ".no_exist", name)) return RSP_OK;
    remote_file file = {.model = hub->model, .revision = hub->commit[0] ? hub->commit : BRANCH, .name = name};
    RSP_TRY(hub_describe(hub->client, &file));
    if (!hub->commit[0] && file.commit[0]) {
        memcpy(hub->commit, file.commit, sizeof hub->commit);
        file.revision = hub->commit;
        if (holds(hub, "snapshots", name) || holds(hub, ".no_exist", name)) return RSP_OK;
    }
    if (file.exists) {
        RSP_TRY(store_blob(hub, &file));
        return store_link(hub, &file);
    }
    /* Only the hub's own word is kept, since a mirror may merely lack the file. The note just saves a
     * request, so a cache that is read-only may go without. */
    char path[PATH_MAX];
    if (file.commit[0] && commit_path(path, hub, ".no_exist", name) == RSP_OK) store_text(path, "");
    return RSP_OK;
}

static rsp_status fetch(repository *hub, const char *name) {
    rsp_status status = bring(hub, name);
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "cannot fetch %s: %s", name, rsp_last_error());
}

static rsp_status fetch_weights(repository *hub) {
    if (!holds(hub, "snapshots", INDEX_FILE)) RSP_TRY(fetch(hub, WEIGHTS_FILE));
    if (holds(hub, "snapshots", WEIGHTS_FILE)) return RSP_OK;
    RSP_TRY(fetch(hub, INDEX_FILE));
    if (!holds(hub, "snapshots", INDEX_FILE)) return RSP_OK;
    char path[PATH_MAX];
    shard_index index;
    RSP_TRY(commit_path(path, hub, "snapshots", INDEX_FILE));
    rsp_status status = shard_index_read(path, &index);
    for (int64_t i = 0; status == RSP_OK && i < index.shards.count; i++)
        status = fetch(hub, index.shards.items[i]);
    shard_index_free(&index);
    return status;
}

static rsp_status fetch_files(repository *hub, int files) {
    RSP_TRY(hub_client_create(&hub->settings, &hub->client));
    if (files & HUB_CONFIG) {
        RSP_TRY(fetch(hub, CONFIG_FILE));
        RSP_TRY(fetch(hub, GENERATION_FILE));
    }
    if (files & HUB_TOKENIZER)
        for (const char *const *name = TOKENIZER_FILES; *name; name++) RSP_TRY(fetch(hub, *name));
    if (files & HUB_WEIGHTS) RSP_TRY(fetch_weights(hub));
    return hub->commit[0] ? RSP_OK : RSP_FAIL(RSP_INVALID, "the hub has no such model; check the name");
}

/* Resolving */

/* The commit that the branch names in the cache, or "". */
static void read_cached_commit(const char *branch_file, char commit[HUB_NAME_BYTES]) {
    byte_list text = {0};
    commit[0] = '\0';
    if (path_exists(branch_file) && text_read_file(branch_file, &text) == RSP_OK &&
        path_is_plain_name(text.items))
        snprintf(commit, HUB_NAME_BYTES, "%.*s", (int)strcspn(text.items, "\n"), text.items);
    free(text.items);
}

static rsp_status update(repository *hub, int files) {
    char branch_file[PATH_MAX], cached[HUB_NAME_BYTES];
    RSP_TRY(path_join(branch_file, hub->root, "refs/" BRANCH));
    read_cached_commit(branch_file, cached);
    rsp_status status = hub->settings.offline
                            ? RSP_FAIL(RSP_INVALID, "it is not in %s; unset HF_HUB_OFFLINE to download it",
                                       hub->settings.cache)
                            : fetch_files(hub, files);
    /* The branch moves last, so that an update that fails leaves the old snapshot usable offline. */
    if (status == RSP_OK)
        return strcmp(cached, hub->commit) == 0 ? RSP_OK : store_text(branch_file, hub->commit);
    if (hub->commit[0]) return RSP_FAIL(status, "%s: %s", hub->model, rsp_last_error());

    memcpy(hub->commit, cached, sizeof hub->commit);
    if (!holds(hub, "snapshots", ""))
        return RSP_FAIL(status, "%s is no folder here, and as a hub name: %s", hub->model, rsp_last_error());
    if (!hub->settings.offline) message_print("using the cached %s: %s", hub->model, rsp_last_error());
    return RSP_OK;
}

rsp_status hub_resolve(const char *model, int files, char **folder) {
    *folder = NULL;
    if (path_is_folder(model)) return string_copy(folder, model);
    if (path_exists(model)) return RSP_FAIL(RSP_INVALID, "%s is a file; give the model's folder", model);
    if (!is_hub_name(model))
        return RSP_FAIL(RSP_INVALID, "%s is neither a folder nor a hub name of the form ORG/NAME", model);

    repository hub = {.model = model};
    RSP_TRY(hub_settings_read(&hub.settings));
    RSP_TRY(find_root(&hub));
    rsp_status status = update(&hub, files);
    hub_client_free(hub.client);
    RSP_TRY(status);
    char snapshot[PATH_MAX];
    RSP_TRY(path_format(snapshot, "%s/snapshots/%s", hub.root, hub.commit));
    return string_copy(folder, snapshot);
}
