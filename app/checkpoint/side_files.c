/* Reads the source's side files, updates them for the training, and writes them beside saved weights. */
#include "checkpoint/side_files.h"

#include <fnmatch.h>

#include "base/range.h"
#include "checkpoint/stop_tokens.h"
#include "formats/model_folder.h"
#include "os/atomic.h"
#include "os/file.h"
#include "os/message.h"

/* The files that transformers may read beside the config and the weights. Only these are copied, since a
 * model's folder can hold anything. */
static const char *const SIDE_FILES[] = {
    "*generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "tokenizer.model.v*",
    "*.tiktoken",
    "tekken.json",
    "chat_template.*",
    "*processor_config.json",
    "tokenization_*.py",
    TEMPLATES_FOLDER,
    "additional_chat_templates/*.jinja",
};

/* Reading */

static rsp_status side_file_read(const char *path, byte_list *content) {
    RSP_TRY(file_read(path, TEXT_MOST_BYTES, content));
    if (content->count < TEXT_MOST_BYTES) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED, "%s is over the limit of %d MiB", path, TEXT_MOST_MIB);
}

static uint64_t side_file_hash(const byte_list *content) {
    return rsp_hash_bytes(0, content->items, content->count);
}

static side_file *find(const side_files *d, const char *name) {
    for (int64_t i = 0; i < d->files.count; i++)
        if (strcmp(d->files.items[i].name, name) == 0) return &d->files.items[i];
    return NULL;
}

static rsp_status find_or_add(side_files *d, const char *name, side_file **file) {
    if ((*file = find(d, name))) return RSP_OK;
    char *copy;
    RSP_TRY(string_copy(&copy, name));
    if (RSP_PUSH(d->files, (side_file){.name = copy}) != RSP_OK) return free(copy), RSP_NO_MEMORY;
    *file = &d->files.items[d->files.count - 1];
    return RSP_OK;
}

typedef struct visit {
    side_files *d;
    const char *prefix; /* of the names in this folder */
} visit;

static rsp_status take_if_side_file(void *context, const char *path, const char *entry) {
    const visit *v = context;
    const char *name = PATH("%s%s", v->prefix, entry);
    side_file *file;
    int64_t i = 0;
    while (i < RSP_COUNT(SIDE_FILES) && fnmatch(SIDE_FILES[i], name, FNM_PATHNAME) != 0) i++;
    if (i == RSP_COUNT(SIDE_FILES) || !path_exists(path)) return RSP_OK;
    if (path_is_folder(path))
        return strcmp(name, TEMPLATES_FOLDER) == 0
                   ? folder_visit(path, take_if_side_file, &(visit){v->d, TEMPLATES_FOLDER "/"})
                   : RSP_OK;
    RSP_TRY(find_or_add(v->d, name, &file));
    RSP_TRY(side_file_read(path, &file->content));
    file->source_hash = side_file_hash(&file->content);
    return RSP_OK;
}

rsp_status side_files_read(const char *folder, const char *base, json *config, side_files *made) {
    visit top = {made, ""};
    *made = (side_files){.config = config};
    RSP_TRY(folder_visit(folder, take_if_side_file, &top));
    return find(made, GENERATION_FILE)
               ? RSP_OK
               : take_if_side_file(&top, PATH_IN(base, GENERATION_FILE), GENERATION_FILE);
}

void side_files_free(side_files *d) {
    for (int64_t i = 0; i < d->files.count; i++)
        free(d->files.items[i].name), free(d->files.items[i].content.items);
    free(d->files.items);
}

/* `*root` is NULL if the model has no such file. */
static rsp_status parse(const side_files *d, const char *name, json **root) {
    const side_file *file = find(d, name);
    *root = NULL;
    return file ? json_parse(name, span_of(&file->content), root) : RSP_OK;
}

/* Changing */

static rsp_status set_content(side_files *d, const char *name, const char *text) {
    side_file *file;
    RSP_TRY(find_or_add(d, name, &file));
    file->content.count = 0;
    return bytes_append(&file->content, text, (int64_t)strlen(text));
}

/* The setting is inside `parent`, unless that is NULL. */
static rsp_status set_limit(side_files *d, const char *name, const char *parent, const char *key,
                            rsp_range outdated, int64_t now) {
    side_file *file = find(d, name);
    json *root;
    int64_t limit;
    if (!file || outdated.end <= outdated.start || !strstr(file->content.items, key)) return RSP_OK;
    RSP_TRY(parse(d, name, &root));
    json *holder = parent ? json_get(root, parent) : root;
    rsp_status status = RSP_OK;
    if (json_as_integer(json_get(holder, key), &limit) && limit >= outdated.start && limit < outdated.end) {
        status = json_set(holder, key, json_new_integer(now));
        if (status == RSP_OK) status = json_print(root, true, &file->content);
    }
    json_free(root);
    return status;
}

/* Raises the tokenizer's limit, which would otherwise truncate inputs of the new length. generate()'s limit
 * changes only if it was the old length, since it may be meant to keep answers short. */
static rsp_status set_length(side_files *d, int64_t before, int64_t now, int64_t trained) {
    const rsp_range outdated[] = {{0, now > before ? now : trained}, {before, before + (now != before)}};
    for (int64_t i = 0; i < RSP_COUNT(outdated); i++) {
        RSP_TRY(set_limit(d, TOKENIZER_CONFIG_FILE, NULL, "model_max_length", outdated[i], now));
        RSP_TRY(set_limit(d, TOKENIZER_CONFIG_FILE, NULL, "max_length", outdated[i], now));
        RSP_TRY(set_limit(d, TOKENIZER_FILE, "truncation", "max_length", outdated[i], now));
    }
    return set_limit(d, GENERATION_FILE, NULL, "max_length", outdated[1], now);
}

/* Without a generation config, transformers takes the stop tokens from the model's. */
static rsp_status set_stops(side_files *d, json *generation, const int32_list *stops) {
    json *settings = generation ? generation : d->config;
    RSP_TRY(json_set(settings, STOPS_SETTING, json_new(JSON_ARRAY)));
    for (int64_t i = 0; i < stops->count; i++)
        RSP_TRY(json_append(json_get(settings, STOPS_SETTING), json_new_integer(stops->items[i])));
    if (!generation) return RSP_OK;
    json_remove(generation, "_from_model_config"); /* or it might be derived again */
    return json_print(generation, true, &find(d, GENERATION_FILE)->content);
}

/* A template in its own file takes precedence over those in tokenizer_config.json. */
static rsp_status set_chat_template(side_files *d, const char *template) {
    for (int64_t i = 0; i < d->files.count; i++)
        if (string_ends_with(d->files.items[i].name, ".jinja"))
            RSP_TRY(set_content(d, d->files.items[i].name, template));
    return set_content(d, TEMPLATE_FILE, template);
}

static rsp_status find_chat_template(const dataset *data, const char **template) {
    *template = NULL;
    for (int64_t i = 0; i < data->sources.count; i++) {
        const char *own = data->sources.items[i].data->chat_template;
        if (own && *template && strcmp(own, *template) != 0)
            return RSP_FAIL(RSP_INVALID,
                            "the --data were prepared with different chat templates, and a model has "
                            "one; --field chat_template=ignore keeps the model's own");
        if (own) *template = own;
    }
    return RSP_OK;
}

static rsp_status add_stop_tokens(side_files *d, const dataset *data, int64_t vocabulary) {
    model_settings settings = {.config = d->config};
    int32_list stops = {0};
    rsp_status status = parse(d, TOKENIZER_FILE, &settings.tokenizer);
    if (status == RSP_OK) status = parse(d, TOKENIZER_CONFIG_FILE, &settings.tokenizer_config);
    if (status == RSP_OK) status = parse(d, GENERATION_FILE, &settings.generation);
    if (status == RSP_OK) status = find_stop_tokens(settings, data, vocabulary, &stops);
    if (status == RSP_OK && stops.count > 0) status = set_stops(d, settings.generation, &stops);
    json_free(settings.tokenizer), json_free(settings.tokenizer_config), json_free(settings.generation);
    free(stops.items);
    return status;
}

rsp_status side_files_prepare(source_model *model, const dataset *data, side_files *d) {
    const char *template;
    int64_t trained = data->longest_sample;
    RSP_TRY(rope_lengthen(trained, model->config_json, &model->config));
    RSP_TRY(side_files_read(model->folder, model->base_folder, model->config_json, d));
    RSP_TRY(set_length(d, model->own_positions, rsp_max(model->config.max_positions, trained), trained));
    RSP_TRY(add_stop_tokens(d, data, model->config.vocabulary));
    RSP_TRY(find_chat_template(data, &template));
    return template ? set_chat_template(d, template) : RSP_OK;
}

/* Writing */

/* transformers 5 calls it dtype, and earlier versions torch_dtype. The source's spelling is kept. */
static rsp_status set_type(json *config, rsp_type type) {
    static const char *const NAMES[] = {
        [RSP_F32] = "float32", [RSP_BF16] = "bfloat16", [RSP_F16] = "float16"};
    bool old = json_get(config, "torch_dtype");
    if (old) RSP_TRY(json_set(config, "torch_dtype", json_new_string(NAMES[type])));
    if (!old || json_get(config, "dtype")) RSP_TRY(json_set(config, "dtype", json_new_string(NAMES[type])));
    return RSP_OK;
}

rsp_status side_files_write(const side_files *d, const char *folder, rsp_type type) {
    RSP_TRY(set_type(d->config, type));
    RSP_TRY(json_write_file(PATH_IN(folder, CONFIG_FILE), d->config));
    for (int64_t i = 0; i < d->files.count; i++) {
        const char *path = PATH_IN(folder, d->files.items[i].name);
        RSP_TRY(folder_make_parent(path));
        RSP_TRY(file_write(path, span_of(&d->files.items[i].content)));
    }
    return RSP_OK;
}

/* Updating a folder in which the user may have added or edited files */

static rsp_status move_in(const char *folder, const char *temporary, const char *name) {
    const char *to = PATH_IN(folder, name);
    RSP_TRY(folder_make_parent(to));
    return path_replace(to, PATH_IN(temporary, name));
}

static rsp_status update_side_file(const side_file *file, const char *folder, const char *temporary) {
    byte_list old = {0};
    const char *path = PATH_IN(folder, file->name);
    if (!path_exists(path)) return move_in(folder, temporary, file->name);
    rsp_status status = side_file_read(path, &old);
    uint64_t hash = side_file_hash(&old);
    free(old.items);
    if (status != RSP_OK || hash == side_file_hash(&file->content)) return status;
    if (hash == file->source_hash) return move_in(folder, temporary, file->name);
    message_print("note: %s has been edited, and stays as it is", path);
    return RSP_OK;
}

/* Whether the configs differ in no more than saving may change. */
static bool is_unedited(const char *path, const char *new_path) {
    json *configs[2] = {0};
    bool equal =
        json_read_file(path, &configs[0]) == RSP_OK && json_read_file(new_path, &configs[1]) == RSP_OK;
    for (int i = 0; i < 2; i++) json_remove(configs[i], "dtype"), json_remove(configs[i], "torch_dtype");
    equal = equal && json_equal(configs[0], configs[1]);
    json_free(configs[0]), json_free(configs[1]);
    return equal;
}

/* The config has to describe the weights, so an edited one is replaced, and kept under another name. */
static rsp_status update_config(const char *folder, const char *temporary) {
    char aside[PATH_MAX];
    const char *path = PATH_IN(folder, CONFIG_FILE);
    if (path_exists(path) && !is_unedited(path, PATH_IN(temporary, CONFIG_FILE))) {
        RSP_TRY(path_choose_unused(aside, PATH_IN(folder, "earlier-" CONFIG_FILE)));
        RSP_TRY(file_copy(aside, path));
        message_print("note: %s was not this run's config, and is kept as %s", path, aside);
    }
    return move_in(folder, temporary, CONFIG_FILE);
}

rsp_status side_files_update(const side_files *d, const char *folder, const char *temporary) {
    for (int64_t i = 0; i < d->files.count; i++)
        RSP_TRY(update_side_file(&d->files.items[i], folder, temporary));
    RSP_TRY(update_config(folder, temporary));
    return move_in(folder, temporary, WEIGHTS_FILE);
}
