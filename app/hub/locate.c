/* Turns --model into folders on disk, choosing a commit of the hub and the files to take from it. A file is
 * fetched after those that change its meaning, and the branch moves last, so an interrupted download leaves
 * nothing that loads as a different model. */
#include "hub/locate.h"

#include <ctype.h>

#include "formats/model_folder.h"
#include "hub/cache.h"
#include "os/message.h"

/* A local folder, or one commit of a model on the hub. */
struct hub_model {
    char name[PATH_MAX];
    hub_settings settings;
    hub_client *client; /* NULL for a folder */
    snapshot cached, chosen;
    bool uses_cache_alone;
    int fetched;
};

/* One file */

static remote_file file_named(const hub_model *hub, const char *name) {
    return (remote_file){.model = hub->name, .revision = hub->chosen.commit, .name = name};
}

/* A file is noted as absent only if the hub itself says so, since a mirror may merely lack it. */
static rsp_status store(hub_model *hub, const remote_file *file) {
    if (file->exists) return snapshot_add(&hub->chosen, hub->client, file);
    if (file->commit[0]) snapshot_note_absence(&hub->chosen, file->name);
    return RSP_OK;
}

static rsp_status name_failure(rsp_status status, const char *name) {
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "cannot fetch %s: %s", name, rsp_last_error());
}

static rsp_status fetch(hub_model *hub, const char *name) {
    if (snapshot_knows(&hub->chosen, name)) return RSP_OK;
    if (hub->uses_cache_alone) return snapshot_check_listed(&hub->chosen, name);
    remote_file file = file_named(hub, name);
    rsp_status status = hub_describe(hub->client, &file, true);
    return name_failure(status == RSP_OK ? store(hub, &file) : status, name);
}

/* Each kind of file */

/* The files that transformers may read for a tokenizer. The vocabulary comes last, so that a cache that has
 * it also has every file that affects it. */
static const char *const TOKENIZER_FILES[] = {TOKENIZER_CONFIG_FILE,
                                              SPECIAL_TOKENS_FILE,
                                              ADDED_TOKENS_FILE,
                                              TEMPLATE_FILE,
                                              "chat_template.json",
                                              "tokenizer.model",
                                              "tekken.json",
                                              TOKENIZER_FILE,
                                              MERGES_FILE,
                                              VOCABULARY_FILE,
                                              NULL};

/* Offline, a copy may do without a tokenizer, and without the other forms of its vocabulary. */
static rsp_status fetch_tokenizer(hub_model *hub) {
    static const char *const NEEDED[] = {TOKENIZER_CONFIG_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE,
                                         TOKENIZER_FILE, NULL};
    if (hub->uses_cache_alone && !folder_has_tokenizer(hub->chosen.folder)) return RSP_OK;
    for (const char *const *name = hub->uses_cache_alone ? NEEDED : TOKENIZER_FILES; *name; name++)
        RSP_TRY(fetch(hub, *name));
    return RSP_OK;
}

static bool is_template(const char *path) {
    static const char FOLDER[] = TEMPLATES_FOLDER "/";
    return path && string_starts_with(path, FOLDER) && path_is_plain_name(path + strlen(FOLDER)) &&
           string_ends_with(path, ".jinja");
}

static rsp_status fetch_templates(hub_model *hub) {
    const snapshot *s = &hub->chosen;
    if (hub->uses_cache_alone && !folder_has_tokenizer(s->folder)) return RSP_OK;
    RSP_TRY(fetch(hub, TEMPLATE_FILE));
    if (hub->uses_cache_alone) return snapshot_check_listed(s, TEMPLATES_FOLDER);
    if (snapshot_knows(s, TEMPLATES_FOLDER) && !snapshot_has(s, TEMPLATES_FOLDER)) return RSP_OK;
    remote_file folder = file_named(hub, TEMPLATES_FOLDER);
    json *listing;
    rsp_status status = name_failure(hub_list(hub->client, &folder, &listing), TEMPLATES_FOLDER);
    json *entries = json_get(listing, HUB_ENTRIES);
    if (listing && json_length(entries) <= 0) snapshot_note_absence(s, TEMPLATES_FOLDER);
    for (int64_t i = 0; status == RSP_OK && i < json_length(entries); i++) {
        const char *path = json_as_text(json_get(json_at(entries, i), "path")).bytes;
        if (is_template(path)) status = fetch(hub, path);
    }
    json_free(listing);
    return status;
}

static rsp_status fetch_with_shards(hub_model *hub, const char *name) {
    RSP_TRY(fetch(hub, name));
    if (!names_an_index(name) || !snapshot_has(&hub->chosen, name)) return RSP_OK;
    shard_index index;
    rsp_status status = shard_index_read(PATH_IN(hub->chosen.folder, name), &index);
    for (int64_t i = 0; status == RSP_OK && i < index.shards.count; i++) {
        const char *shard = index.shards.items[i];
        status = fetch(hub, shard);
        if (status == RSP_OK && !snapshot_has(&hub->chosen, shard))
            status = RSP_FAIL(RSP_INVALID, "%s lacks %.200s",
                              hub->uses_cache_alone ? "the cached copy" : "the hub", shard);
    }
    shard_index_free(&index);
    return status;
}

static rsp_status fetch_weights(hub_model *hub) {
    json *config;
    const char *name;
    rsp_status status;
    RSP_TRY(folder_read_json(hub->chosen.folder, CONFIG_FILE, &config));
    RSP_TRY_OR_DONE(weights_name_read(config, &name));
    RSP_TRY_OR_DONE(fetch_with_shards(hub, name ? name : WEIGHTS_FILE));
    if (!name && !snapshot_has(&hub->chosen, WEIGHTS_FILE)) status = fetch_with_shards(hub, INDEX_FILE);
done:
    json_free(config);
    return status;
}

static rsp_status fetch_files(hub_model *hub, int files) {
    if (files & HUB_CONFIG) {
        RSP_TRY(fetch(hub, CONFIG_FILE));
        RSP_TRY(fetch(hub, GENERATION_FILE));
        RSP_TRY(fetch(hub, ADAPTER_CONFIG_FILE));
    }
    if (files & HUB_TEMPLATES) RSP_TRY(fetch_templates(hub));
    if (files & HUB_TOKENIZER) RSP_TRY(fetch_tokenizer(hub));
    if (files & HUB_ADAPTER) RSP_TRY(fetch(hub, ADAPTER_WEIGHTS_FILE));
    return files & HUB_WEIGHTS ? fetch_weights(hub) : RSP_OK;
}

static rsp_status hub_fetch(hub_model *hub, int files) {
    rsp_status status = hub->client ? fetch_files(hub, files) : RSP_OK;
    if (status == RSP_OK) return hub->fetched |= files, RSP_OK;
    return RSP_FAIL(status, "%s: %s%s", hub->name, rsp_last_error(),
                    !hub->uses_cache_alone  ? ""
                    : hub->settings.offline ? "; unset HF_HUB_OFFLINE to download it"
                                            : "; try again when the hub answers");
}

/* Choosing the commit */

static bool cache_has(hub_model *hub, int files) {
    const snapshot *s = &hub->chosen;
    hub->uses_cache_alone = true;
    bool has = snapshot_has(s, "") && fetch_files(hub, files) == RSP_OK &&
               (!(files & HUB_TOKENIZER) || snapshot_knows(s, TOKENIZER_FILE)) &&
               (!(files & HUB_WEIGHTS) || snapshot_has_weights(s));
    hub->uses_cache_alone = false;
    return has;
}

/* Any reply names the commit, but a mirror's may not if the file is absent. */
static rsp_status ask_for_commit(hub_model *hub, bool retries, remote_file *file) {
    static const char *const NAMES[] = {CONFIG_FILE, ADAPTER_CONFIG_FILE, TOKENIZER_FILE};
    for (int64_t i = 0; i < RSP_COUNT(NAMES); i++) {
        *file = (remote_file){.model = hub->name, .revision = HUB_BRANCH, .name = NAMES[i]};
        RSP_TRY(name_failure(hub_describe(hub->client, file, retries), NAMES[i]));
        if (file->commit[0]) return RSP_OK;
    }
    return RSP_FAIL(RSP_INVALID, "the hub has no such model; check the name");
}

/* As in huggingface_hub, a hub that is down is waited for only if the cache cannot serve. */
static rsp_status choose_commit(hub_model *hub, int files) {
    remote_file file;
    rsp_status status = hub->settings.offline
                            ? RSP_FAIL(RSP_INVALID, "it is not in %s; unset HF_HUB_OFFLINE to download it",
                                       hub->settings.cache)
                            : ask_for_commit(hub, !cache_has(hub, files), &file);
    if (status == RSP_OK) {
        RSP_TRY(snapshot_set_commit(&hub->chosen, file.commit));
        file.revision = hub->chosen.commit;
        if (!snapshot_knows(&hub->chosen, file.name)) status = name_failure(store(hub, &file), file.name);
        return error_in(hub->name, status);
    }
    if (!snapshot_has(&hub->cached, ""))
        return RSP_FAIL(status, "%s is no folder here, and as a hub name: %s", hub->name, rsp_last_error());
    if (!hub->settings.offline) message_print("using the cached %s: %s", hub->name, rsp_last_error());
    hub->uses_cache_alone = true;
    return RSP_OK;
}

/* NAME or ORG/NAME, where neither part starts with a dot. */
static bool is_hub_name(const char *model) {
    const char *slash = strchr(model, '/'), *name = slash ? slash + 1 : model;
    for (const char *at = model; *at; at++)
        if (at != slash && !isalnum((uint8_t)*at) && !strchr("-_.", *at)) return false;
    return slash != model && model[0] != '.' && name[0] && name[0] != '.' && !strstr(model, "--");
}

/* `files` are all that may be fetched later: when the hub is busy, a cached commit that has them is taken. */
static rsp_status hub_open(const char *model, int files, hub_model **opened) {
    RSP_TRY(RSP_NEW(*opened, 1));
    hub_model *hub = *opened;
    RSP_TRY(path_format(hub->name, "%s", model));
    if (path_is_folder(model)) return RSP_OK;
    if (path_exists(model)) return RSP_FAIL(RSP_INVALID, "%s is a file; give the model's folder", model);
    if (!is_hub_name(model))
        return RSP_FAIL(RSP_INVALID, "%s is neither a folder nor a hub name of the form ORG/NAME", model);
    RSP_TRY(hub_settings_read(&hub->settings));
    RSP_TRY(hub_client_create(&hub->settings, &hub->client));
    RSP_TRY(snapshot_of_branch(hub->settings.cache, model, &hub->cached));
    hub->chosen = hub->cached;
    return choose_commit(hub, files);
}

static void hub_close(hub_model *hub) {
    if (hub) hub_client_free(hub->client);
    free(hub);
}

static const char *hub_folder(const hub_model *hub) { return hub->client ? hub->chosen.folder : hub->name; }

/* Makes this the commit that is used offline, unless the previous one has more of the model's files. */
static rsp_status hub_finish(hub_model *hub) {
    const snapshot *old = &hub->cached;
    if (strcmp(old->commit, hub->chosen.commit) == 0) return RSP_OK;
    bool loses_weights = snapshot_has_weights(old) && !(hub->fetched & (HUB_WEIGHTS | HUB_ADAPTER));
    bool loses_tokenizer =
        old->commit[0] && folder_has_tokenizer(old->folder) && !(hub->fetched & HUB_TOKENIZER);
    return loses_weights || loses_tokenizer ? RSP_OK : snapshot_move_branch(&hub->chosen);
}

/* Adapters and their base models */

enum { ALL_WEIGHTS = HUB_WEIGHTS | HUB_ADAPTER };

static rsp_status open_part(const char *name, int files, hub_model **opened) {
    RSP_TRY(hub_open(name, files | HUB_CONFIG, opened));
    return hub_fetch(*opened, (files | HUB_CONFIG) & ~ALL_WEIGHTS);
}

/* transformers loads a local folder's own weights if it has a config, but never those of an adapter's
 * repository. */
static bool needs_base(const model_location *at, const char *name) {
    if (!(at->files & HUB_CONFIG)) return !folder_has_tokenizer(at->base);
    return !folder_has(at->base, CONFIG_FILE) || (at->adapter && !path_is_folder(name));
}

static rsp_status follow_adapter(model_location *at, const char *name, json *config) {
    const char *base = json_get_string(config, "base_model_name_or_path");
    if (at->files & HUB_ADAPTER) at->adapter = at->base;
    if (!needs_base(at, name)) return RSP_OK;
    if (!base || !base[0])
        return folder_has(at->base, CONFIG_FILE)
                   ? RSP_OK
                   : RSP_FAIL(RSP_INVALID,
                              "%s/" ADAPTER_CONFIG_FILE
                              " names no base model; set its base_model_name_or_path",
                              name);
    rsp_status status = open_part(base, at->files, &at->named_by_adapter);
    if (status != RSP_OK)
        return RSP_FAIL(status, "the base_model_name_or_path of %s/" ADAPTER_CONFIG_FILE ": %s", name,
                        rsp_last_error());
    at->base = hub_folder(at->named_by_adapter);
    if (!folder_has_tokenizer(at->tokenizer)) at->tokenizer = at->base;
    return RSP_OK;
}

rsp_status model_locate(const char *name, int files, model_location *at) {
    json *adapter_config;
    *at = (model_location){.files = files};
    RSP_TRY(open_part(name, files, &at->named));
    at->base = at->tokenizer = hub_folder(at->named);
    if (!(files & HUB_ADAPTER) && !needs_base(at, name)) return RSP_OK;
    RSP_TRY(folder_read_json(at->base, ADAPTER_CONFIG_FILE, &adapter_config));
    rsp_status status = adapter_config ? follow_adapter(at, name, adapter_config) : RSP_OK;
    json_free(adapter_config);
    return status;
}

rsp_status model_fetch_rest(model_location *at) {
    if (at->adapter) RSP_TRY(hub_fetch(at->named, HUB_ADAPTER));
    RSP_TRY(hub_fetch(at->named_by_adapter ? at->named_by_adapter : at->named, at->files & HUB_WEIGHTS));
    if (at->named_by_adapter) RSP_TRY(hub_finish(at->named_by_adapter));
    return hub_finish(at->named);
}

void model_location_free(model_location *at) {
    hub_close(at->named);
    hub_close(at->named_by_adapter);
}
