#include "io/model_description.h"

#include <fnmatch.h>

#include "base/range.h"
#include "io/file.h"
#include "io/model_files.h"

#define STOPS "eos_token_id"

/* All that transformers may read beside the config and the weights. A model's folder can hold anything else,
 * so nothing else is taken. */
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

rsp_status side_file_read(const char *path, byte_list *content) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return FILE_FAIL("open", path);
    rsp_status status = file_read_until(stream, path, TEXT_MOST_BYTES, content);
    fclose(stream);
    if (status != RSP_OK || content->count < TEXT_MOST_BYTES) return status;
    return RSP_FAIL(RSP_UNSUPPORTED, "%s is over the limit of %d MiB", path, TEXT_MOST_MIB);
}

uint64_t side_file_hash(const byte_list *content) {
    return rsp_hash_bytes(0, content->items, content->count);
}

static side_file *find(const model_description *d, const char *name) {
    for (int64_t i = 0; i < d->files.count; i++)
        if (strcmp(d->files.items[i].name, name) == 0) return &d->files.items[i];
    return NULL;
}

static rsp_status find_or_add(model_description *d, const char *name, side_file **file) {
    if ((*file = find(d, name))) return RSP_OK;
    char *copy;
    RSP_TRY(string_copy(&copy, name));
    if (RSP_PUSH(d->files, (side_file){.name = copy}) != RSP_OK) return free(copy), RSP_NO_MEMORY;
    *file = &d->files.items[d->files.count - 1];
    return RSP_OK;
}

typedef struct visit {
    model_description *d;
    const char *prefix; /* of the names in this folder */
} visit;

static rsp_status take_if_side_file(void *context, const char *folder, const char *entry) {
    const visit *v = context;
    char name[PATH_MAX], path[PATH_MAX];
    side_file *file;
    RSP_TRY(path_format(name, "%s%s", v->prefix, entry));
    RSP_TRY(path_join(path, folder, entry));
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

rsp_status description_read(const char *source, const char *base, json *config, model_description *made) {
    visit top = {made, ""};
    *made = (model_description){.config = config};
    RSP_TRY(folder_visit(source, take_if_side_file, &top));
    return find(made, GENERATION_FILE) ? RSP_OK : take_if_side_file(&top, base, GENERATION_FILE);
}

void description_free(model_description *d) {
    for (int64_t i = 0; i < d->files.count; i++)
        free(d->files.items[i].name), free(d->files.items[i].content.items);
    free(d->files.items);
}

/* `*root` is NULL if the model has no such file. */
static rsp_status parse(const model_description *d, const char *name, json **root) {
    const side_file *file = find(d, name);
    *root = NULL;
    return file ? json_parse(name, span_of(&file->content), root) : RSP_OK;
}

static rsp_status list_special(json *root, token_list *ids) {
    json *listed = json_get(root, "added_tokens"), *by_id = json_get(root, "added_tokens_decoder");
    for (int64_t i = 0, id; i < json_length(listed); i++)
        if (json_is_true(json_get(json_at(listed, i), "special")) &&
            json_as_integer(json_get(json_at(listed, i), "id"), &id))
            RSP_TRY(RSP_PUSH(*ids, (int32_t)id));
    JSON_EACH (by_id, member) {
        if (json_is_true(json_get(member.value, "special")))
            RSP_TRY(RSP_PUSH(*ids, (int32_t)strtol(member.key, NULL, 10)));
    }
    return RSP_OK;
}

/* As byte-level BPE and SentencePiece spell a space or a line break. */
static bool is_blank(const char *word) {
    static const char *const BLANKS[] = {"Ġ", "Ċ", "▁", "\n", "<0x0A>"};
    for (int64_t i = 0; i < RSP_COUNT(BLANKS); i++) {
        size_t length = strlen(BLANKS[i]);
        if (strncmp(word, BLANKS[i], length) == 0) word += length, i = -1;
        if (!*word) return true;
    }
    return false;
}

static rsp_status list_blank(json *root, token_list *ids) {
    json *words = json_get(json_get(root, "model"), "vocab");
    JSON_EACH (words, member) {
        if (is_blank(member.key)) RSP_TRY(RSP_PUSH(*ids, (int32_t)json_integer_or(member.value, 0)));
    }
    return RSP_OK;
}

/* One id, or a list of them. */
static rsp_status list_stops(json *settings, token_list *ids) {
    json *stops = json_get(settings, STOPS);
    for (int64_t i = 0, id; i < llabs(json_length(stops)); i++)
        if (json_as_integer(json_length(stops) < 0 ? stops : json_at(stops, i), &id))
            RSP_TRY(RSP_PUSH(*ids, (int32_t)id));
    return RSP_OK;
}

rsp_status description_token_kinds(const model_description *d, token_kinds *kinds) {
    static const char *const NAMES[] = {TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, GENERATION_FILE};
    for (int64_t i = 0; i < RSP_COUNT(NAMES); i++) {
        json *root;
        RSP_TRY(parse(d, NAMES[i], &root));
        rsp_status status = list_special(root, &kinds->special);
        if (status == RSP_OK) status = list_blank(root, &kinds->blank);
        if (status == RSP_OK) status = list_stops(root, &kinds->stops);
        json_free(root);
        RSP_TRY(status);
    }
    return kinds->stops.count > 0 ? RSP_OK : list_stops(d->config, &kinds->stops);
}

/* Changing */

static rsp_status set_content(model_description *d, const char *name, const char *text) {
    side_file *file;
    RSP_TRY(find_or_add(d, name, &file));
    file->content.count = 0;
    return bytes_append(&file->content, text, (int64_t)strlen(text));
}

/* The setting is inside `parent`, unless that is NULL. */
static rsp_status set_limit(model_description *d, const char *name, const char *parent, const char *key,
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

/* A tokenizer's limit below the new length would cut inputs. generate()'s may be a wish for short answers. */
rsp_status description_set_length(model_description *d, int64_t before, int64_t now, int64_t trained) {
    const rsp_range outdated[] = {{0, now > before ? now : trained}, {before, before + (now != before)}};
    for (int64_t i = 0; i < RSP_COUNT(outdated); i++) {
        RSP_TRY(set_limit(d, TOKENIZER_CONFIG_FILE, NULL, "model_max_length", outdated[i], now));
        RSP_TRY(set_limit(d, TOKENIZER_CONFIG_FILE, NULL, "max_length", outdated[i], now));
        RSP_TRY(set_limit(d, TOKENIZER_FILE, "truncation", "max_length", outdated[i], now));
    }
    return set_limit(d, GENERATION_FILE, NULL, "max_length", outdated[1], now);
}

static rsp_status set_stops(json *settings, const token_list *stops) {
    RSP_TRY(json_set(settings, STOPS, json_new(JSON_ARRAY)));
    for (int64_t i = 0; i < stops->count; i++)
        RSP_TRY(json_append(json_get(settings, STOPS), json_new_integer(stops->items[i])));
    return RSP_OK;
}

/* Without a generation config, transformers takes the stop tokens from the model's. */
rsp_status description_set_stops(model_description *d, const token_list *stops) {
    json *generation;
    RSP_TRY(parse(d, GENERATION_FILE, &generation));
    if (!generation) return set_stops(d->config, stops);
    json_remove(generation, "_from_model_config"); /* or it might be derived again */
    rsp_status status = set_stops(generation, stops);
    if (status == RSP_OK) status = json_print(generation, true, &find(d, GENERATION_FILE)->content);
    json_free(generation);
    return status;
}

/* A template in a file outranks those in tokenizer_config.json. */
rsp_status description_set_chat_template(model_description *d, const char *source) {
    for (int64_t i = 0; i < d->files.count; i++)
        if (string_ends_with(d->files.items[i].name, ".jinja"))
            RSP_TRY(set_content(d, d->files.items[i].name, source));
    return set_content(d, TEMPLATE_FILE, source);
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

rsp_status description_write(const model_description *d, const char *folder, rsp_type type) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, folder, CONFIG_FILE));
    RSP_TRY(set_type(d->config, type));
    RSP_TRY(json_write_file(path, d->config));
    for (int64_t i = 0; i < d->files.count; i++) {
        const side_file *file = &d->files.items[i];
        RSP_TRY(path_join(path, folder, file->name));
        RSP_TRY(folder_make_parent(path));
        RSP_TRY(file_write(path, span_of(&file->content)));
    }
    return RSP_OK;
}
