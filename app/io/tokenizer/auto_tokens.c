/* AutoTokenizer adds the tokens that have ids, in their order, and then the special ones that are still
 * missing. A token gets its id in the vocabulary or else the next free one, whatever id a file states. */
#include "io/model_files.h"
#include "io/tokenizer/auto_tokenizer.h"
#include "io/tokenizer/step.h"

typedef struct token {
    const char *content;
    json_object *flags; /* may be NULL */
    int64_t id, order;  /* as stated; of two with one id, the later counts */
    bool is_special, is_new;
    bool is_normalized; /* whether or not it is special */
} token;

typedef RSP_LIST(token) token_set;

typedef struct gathering {
    const tokenizer_class *class;
    const tokenizer_files *files;
    json_object *root;
    token_set numbered, special;
    json_object *extra[2];   /* the lists of further special tokens */
    int64_t named;           /* the first of `special`, such as eos_token */
    json_object *by_content; /* the entries of the root's added_tokens */
    int64_t next_id;
} gathering;

/* A token is a string, or an object with its content and flags. */
static rsp_status push(token_set *set, const char *file, json_object *value, int64_t id, bool is_special) {
    json_object *content = json_get(value, "content");
    token made = {json_as_text(content ? content : value).bytes, content ? value : NULL, id, set->count,
                  .is_special = is_special};
    if (made.content) return RSP_PUSH(*set, made);
    return RSP_FAIL(RSP_INVALID, "%s: %.80s is no token; it must be a string, or an object with content",
                    file, json_show(value));
}

/* Special tokens */

static const char *const ROLES[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};

static bool has_key(json_object *object, const char *key) {
    return json_object_object_get_ex(object, key, NULL);
}

static rsp_status push_special(gathering *g, json_object *file, json_object *value) {
    bool in_config = file == g->files->config;
    bool is_special = !in_config || !json_get(value, "content") || setting_is_on(value, "special");
    return value ? push(&g->special, in_config ? TOKENIZER_CONFIG_FILE : SPECIAL_TOKENS_FILE, value, 0,
                        is_special)
                 : RSP_OK;
}

static const char *usual_token(const gathering *g, const char *role) {
    if (strcmp(role, "pad_token") == 0)
        return g->class->pre_tokenizer ? g->class->padding
                                       : json_as_text(json_get(json_get(g->root, "padding"), role)).bytes;
    bool has = strcmp(role, "eos_token") == 0 || strcmp(role, "unk_token") == 0 ||
               (strcmp(role, "bos_token") == 0 && g->class->starts_with_text_end);
    return has ? g->class->text_end : NULL;
}

static json_object *file_with_role(const gathering *g, const char *role) {
    return has_key(g->files->special_tokens, role) ? g->files->special_tokens : g->files->config;
}

static rsp_status gather_role(gathering *g, const char *role) {
    json_object *file = file_with_role(g, role);
    if (has_key(file, role)) return push_special(g, file, json_get(file, role));
    const char *usual = usual_token(g, role);
    return usual ? RSP_PUSH(g->special, (token){usual, .is_special = true}) : RSP_OK;
}

static json_object *file_with_other_role(const gathering *g, const char *role) {
    bool config_wins =
        json_as_text(json_get(g->files->config, role)).bytes || !has_key(g->files->special_tokens, role);
    return config_wins ? g->files->config : g->files->special_tokens;
}

/* Such as image_token. transformers takes those that are objects first. */
static rsp_status gather_other_roles(gathering *g, json_object *file, json_type type) {
    if (!file) return RSP_OK;
    json_object_object_foreach (file, key, value) {
        bool is_other = path_has_ending(key, "_token") && json_object_is_type(value, type) &&
                        (type == json_type_string || json_get(value, "content"));
        for (int64_t i = 0; i < RSP_COUNT(ROLES); i++) is_other &= strcmp(key, ROLES[i]) != 0;
        if (is_other && file == file_with_other_role(g, key)) RSP_TRY(push_special(g, file, value));
    }
    return RSP_OK;
}

static rsp_status gather_members(gathering *g, json_object *file, json_object *tokens, json_type type) {
    if (!json_object_is_type(tokens, type)) return RSP_OK;
    for (int64_t i = 0; i < json_length(tokens); i++) RSP_TRY(push_special(g, file, json_at(tokens, i)));
    if (type == json_type_array) return RSP_OK;
    json_object_object_foreach (tokens, role, value) {
        (void)role;
        RSP_TRY(push_special(g, file, value));
    }
    return RSP_OK;
}

/* extra_special_tokens is a list, or an object of further roles. Its older name counts only in its absence.
 */
static rsp_status gather_special(gathering *g) {
    static const char EXTRA[] = "extra_special_tokens", OLDER[] = "additional_special_tokens";
    json_object *config = g->files->config, *map = g->files->special_tokens;
    json_object *in_config = json_get(config, EXTRA), *in_map = json_get(map, EXTRA);
    bool has_roles =
        json_object_is_type(in_config, json_type_object) && json_object_object_length(in_config) > 0;
    if (!has_roles && json_length(in_config) <= 0 && has_key(config, OLDER))
        in_config = json_get(config, OLDER);

    for (int64_t i = 0; i < RSP_COUNT(ROLES); i++) RSP_TRY(gather_role(g, ROLES[i]));
    RSP_TRY(gather_other_roles(g, config, json_type_object));
    RSP_TRY(gather_other_roles(g, map, json_type_object));
    RSP_TRY(gather_other_roles(g, map, json_type_string));
    RSP_TRY(gather_other_roles(g, config, json_type_string));
    RSP_TRY(gather_members(g, config, json_get(config, "model_specific_special_tokens"), json_type_object));
    RSP_TRY(gather_members(g, config, in_config, json_type_object));
    RSP_TRY(gather_members(g, map, in_map, json_type_object));
    g->named = g->special.count, g->extra[0] = in_config, g->extra[1] = in_map;
    RSP_TRY(gather_members(g, config, in_config, json_type_array));
    RSP_TRY(gather_members(g, map, in_map, json_type_array));
    if (json_length(in_config) >= 0 || json_length(in_map) >= 0) return RSP_OK;
    if (has_key(map, OLDER)) return gather_members(g, map, json_get(map, OLDER), json_type_array);
    return gather_members(g, config, json_get(config, OLDER), json_type_array);
}

static bool has_role(const gathering *g, const char *content) {
    for (int64_t i = 0; i < g->named; i++)
        if (strcmp(g->special.items[i].content, content) == 0) return true;
    return false;
}

/* Tokens with ids */

static rsp_status gather_decoder(gathering *g, json_object *decoder) {
    if (!json_object_is_type(decoder, json_type_object))
        return RSP_FAIL(RSP_INVALID,
                        TOKENIZER_CONFIG_FILE ": added_tokens_decoder must be an object of ids and tokens");
    json_object_object_foreach (decoder, id, value) {
        RSP_TRY(push(&g->numbered, TOKENIZER_CONFIG_FILE, value, strtoll(id, NULL, 10),
                     setting_is_on(value, "special")));
    }
    return RSP_OK;
}

static bool is_token(json_object *value, const char *content) {
    return json_is_text(value, content) || json_is_text(json_get(value, "content"), content);
}

/* The older file has no flags. Its special tokens are those that the other files give a usual role, or list
 * as extra. */
static bool is_stated_special(const gathering *g, const char *content) {
    for (int64_t i = 0; i < RSP_COUNT(ROLES); i++)
        if (is_token(json_get(file_with_role(g, ROLES[i]), ROLES[i]), content)) return true;
    for (int64_t list = 0; list < RSP_COUNT(g->extra); list++)
        for (int64_t i = 0; i < json_length(g->extra[list]); i++)
            if (is_token(json_at(g->extra[list], i), content)) return true;
    return false;
}

static rsp_status gather_older_file(gathering *g) {
    json_object_object_foreach (g->files->added_tokens, content, value) {
        bool is_special = is_stated_special(g, content);
        token made = {content, .order = g->numbered.count, .is_special = is_special,
                      .is_normalized = !is_special};
        if (!json_as_integer(value, &made.id))
            return RSP_FAIL(RSP_INVALID,
                            ADDED_TOKENS_FILE ": the id of %.80s is %.40s; it must be an integer", content,
                            json_show(value));
        RSP_TRY(RSP_PUSH(g->numbered, made));
    }
    return RSP_OK;
}

static rsp_status gather_numbered(gathering *g, json_object *in_file) {
    json_object *decoder = json_get(g->files->config, "added_tokens_decoder");
    if (decoder) return gather_decoder(g, decoder);
    if (g->files->added_tokens) RSP_TRY(gather_older_file(g));
    for (int64_t i = 0; i < json_length(in_file); i++) {
        json_object *entry = json_at(in_file, i);
        RSP_TRY(push(&g->numbered, TOKENIZER_FILE, entry, json_object_get_int64(json_get(entry, "id")),
                     setting_is_on(entry, "special")));
    }
    return RSP_OK;
}

static int by_id(const void *left, const void *right) {
    const token *a = left, *b = right;
    return a->id != b->id ? (a->id > b->id) - (a->id < b->id) : (a->order > b->order) - (a->order < b->order);
}

/* Adding */

static json_object *vocabulary_id(const gathering *g, const char *content) {
    return json_get(json_get(json_get(g->root, "model"), "vocab"), content);
}

static rsp_status index_entry(gathering *g, json_object *entry) {
    const char *content = json_as_text(json_get(entry, "content")).bytes;
    if (!content) return RSP_OK;
    g->next_id += !vocabulary_id(g, content);
    return json_set(g->by_content, content, json_object_get(entry));
}

static rsp_status new_entry(gathering *g, const char *content, json_object **entry) {
    json_object *known = vocabulary_id(g, content);
    RSP_TRY(json_append(json_get(g->root, "added_tokens"), *entry = json_object_new_object()));
    RSP_TRY(json_set(*entry, "id", json_object_new_int64(known ? json_object_get_int64(known) : g->next_id)));
    RSP_TRY(json_set(*entry, "content", json_object_new_string(content)));
    return index_entry(g, *entry);
}

/* A token that is there already gets the new flags, but stays special. */
static rsp_status add(gathering *g, token t) {
    static const char *const FLAGS[] = {"single_word", "lstrip", "rstrip"};
    json_object *entry = json_get(g->by_content, t.content), *normalized = json_get(t.flags, "normalized");
    bool is_special = t.is_special || has_role(g, t.content);
    if (!t.content[0]) return RSP_OK;
    if (!entry) RSP_TRY(new_entry(g, t.content, &entry));
    RSP_TRY(json_set(entry, "normalized",
                     json_object_new_boolean(normalized ? json_object_get_boolean(normalized)
                                                        : t.is_normalized || !is_special)));
    for (int64_t i = 0; i < RSP_COUNT(FLAGS); i++)
        RSP_TRY(json_set(entry, FLAGS[i], json_object_new_boolean(setting_is_on(t.flags, FLAGS[i]))));
    return is_special ? json_set(entry, "special", json_object_new_boolean(true)) : RSP_OK;
}

/* Those that had no entry before. Of one that is named twice, the later flags count. */
static rsp_status add_special(gathering *g) {
    token *special = g->special.items;
    for (int64_t i = 0; i < g->special.count; i++)
        special[i].is_new = !json_get(g->by_content, special[i].content);
    for (int64_t i = 0; i < g->special.count; i++) {
        if (g->class->resets_special_tokens)
            RSP_TRY(add(g, (token){special[i].content, .is_special = true}));
        else if (special[i].is_new)
            RSP_TRY(add(g, special[i]));
    }
    return RSP_OK;
}

/* A class with a pipeline of its own starts without the file's added tokens. */
static rsp_status add_all(gathering *g, json_object *in_file) {
    if (g->class->pre_tokenizer || !in_file)
        RSP_TRY(json_set(g->root, "added_tokens", json_object_new_array()));
    else
        for (int64_t i = 0; i < json_length(in_file); i++) RSP_TRY(index_entry(g, json_at(in_file, i)));
    token *numbered = g->numbered.items;
    if (numbered) qsort(numbered, (size_t)g->numbered.count, sizeof *numbered, by_id);
    for (int64_t i = 0; numbered && i < g->numbered.count; i++)
        if (i + 1 == g->numbered.count || numbered[i + 1].id != numbered[i].id) RSP_TRY(add(g, numbered[i]));
    return add_special(g);
}

rsp_status auto_tokens_add(json_object *root, const tokenizer_class *class, const tokenizer_files *files) {
    json_object *vocabulary = json_get(json_get(root, "model"), "vocab"),
                *in_file = json_get(root, "added_tokens");
    /* What is malformed is reported when the tokenizer is built. */
    if (!json_object_is_type(vocabulary, json_type_object) || (in_file && json_length(in_file) < 0))
        return RSP_OK;
    gathering g = {class, files, root, .by_content = json_object_new_object(),
                   .next_id = json_object_object_length(vocabulary)};
    if (!g.by_content) return RSP_FAIL(RSP_NO_MEMORY, "out of memory for a tokenizer");
    json_object_get(in_file); /* the tokens point into it */
    rsp_status status = gather_special(&g);
    if (status == RSP_OK) status = gather_numbered(&g, in_file);
    if (status == RSP_OK) status = add_all(&g, in_file);
    json_object_put(in_file);
    json_object_put(g.by_content);
    free(g.numbered.items);
    free(g.special.items);
    return status;
}
