/* Changes the content of tokenizer.json as transformers' AutoTokenizer does: it adds the tokens that other
 * files name, and some of its classes bring steps of their own. */
#include "formats/json.h"
#include "formats/model_folder.h"
#include "formats/text.h"
#include "tokenizer/step.h"

typedef struct tokenizer_class {
    const char *name;
    /* All of these are for a class that takes only the vocabulary and the merges from the file. */
    const char *pre_tokenizer;      /* as JSON */
    const char *text_end, *padding; /* its special tokens where the files name none */
    bool has_nfc, starts_with_text_end;
    bool resets_special_tokens; /* they lose lstrip and the like */
} tokenizer_class;

/* NULL for a file that is absent. */
typedef struct tokenizer_files {
    json *config, *special_tokens, *added_tokens;
} tokenizer_files;

typedef struct token {
    const char *content;
    json *flags;       /* may be NULL */
    int64_t id, order; /* as stated; of two with one id, the later counts */
    bool is_special, is_new;
    bool is_normalized; /* whether or not it is special */
} token;

typedef RSP_LIST(token) token_set;

typedef struct gathering {
    const tokenizer_class *class;
    const tokenizer_files *files;
    json *root;
    token_set numbered, special;
    json *extra[2];   /* the lists of further special tokens */
    int64_t named;    /* the first of `special`, such as eos_token */
    json *by_content; /* the entries of the root's added_tokens */
    int64_t next_id;
} gathering;

/* A token is a string, or an object with its content and flags. */
static rsp_status push(token_set *set, const char *file, json *value, int64_t id, bool is_special) {
    json *content = json_get(value, "content");
    token made = {json_as_text(content ? content : value).bytes, content ? value : NULL, id, set->count,
                  .is_special = is_special};
    if (made.content) return RSP_PUSH(*set, made);
    return RSP_FAIL(RSP_INVALID, "%s: %.80s is no token; it must be a string, or an object with content",
                    file, json_show(value));
}

/* Special tokens */

static const char *const ROLES[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};

static rsp_status push_special(gathering *g, json *file, json *value) {
    bool in_config = file == g->files->config;
    bool is_special = !in_config || !json_get(value, "content") || json_is_on(value, "special");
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

static json *file_with_role(const gathering *g, const char *role) {
    return json_has(g->files->special_tokens, role) ? g->files->special_tokens : g->files->config;
}

static rsp_status gather_role(gathering *g, const char *role) {
    json *file = file_with_role(g, role);
    if (json_has(file, role)) return push_special(g, file, json_get(file, role));
    const char *usual = usual_token(g, role);
    return usual ? RSP_PUSH(g->special, (token){usual, .is_special = true}) : RSP_OK;
}

static json *file_with_other_role(const gathering *g, const char *role) {
    bool config_wins = json_get_string(g->files->config, role) || !json_has(g->files->special_tokens, role);
    return config_wins ? g->files->config : g->files->special_tokens;
}

/* Such as image_token. transformers takes those that are objects first. */
static rsp_status gather_other_roles(gathering *g, json *file, json_type type) {
    JSON_EACH (file, member) {
        bool is_other = string_ends_with(member.key, "_token") && json_type_of(member.value) == type &&
                        (type == JSON_STRING || json_get(member.value, "content"));
        for (int64_t i = 0; i < RSP_COUNT(ROLES); i++) is_other &= strcmp(member.key, ROLES[i]) != 0;
        if (is_other && file == file_with_other_role(g, member.key))
            RSP_TRY(push_special(g, file, member.value));
    }
    return RSP_OK;
}

static rsp_status gather_members(gathering *g, json *file, json *tokens, json_type type) {
    if (json_type_of(tokens) != type) return RSP_OK;
    for (int64_t i = 0; i < json_length(tokens); i++) RSP_TRY(push_special(g, file, json_at(tokens, i)));
    JSON_EACH (tokens, member) {
        RSP_TRY(push_special(g, file, member.value));
    }
    return RSP_OK;
}

/* extra_special_tokens is a list, or an object of further roles. Its older name is only a fallback. */
static rsp_status gather_special(gathering *g) {
    static const char EXTRA[] = "extra_special_tokens", OLDER[] = "additional_special_tokens";
    json *config = g->files->config, *map = g->files->special_tokens;
    json *in_config = json_get(config, EXTRA), *in_map = json_get(map, EXTRA);
    bool has_roles = json_size(in_config) > 0;
    if (!has_roles && json_length(in_config) <= 0 && json_has(config, OLDER))
        in_config = json_get(config, OLDER);

    for (int64_t i = 0; i < RSP_COUNT(ROLES); i++) RSP_TRY(gather_role(g, ROLES[i]));
    RSP_TRY(gather_other_roles(g, config, JSON_OBJECT));
    RSP_TRY(gather_other_roles(g, map, JSON_OBJECT));
    RSP_TRY(gather_other_roles(g, map, JSON_STRING));
    RSP_TRY(gather_other_roles(g, config, JSON_STRING));
    RSP_TRY(gather_members(g, config, json_get(config, "model_specific_special_tokens"), JSON_OBJECT));
    RSP_TRY(gather_members(g, config, in_config, JSON_OBJECT));
    RSP_TRY(gather_members(g, map, in_map, JSON_OBJECT));
    g->named = g->special.count, g->extra[0] = in_config, g->extra[1] = in_map;
    RSP_TRY(gather_members(g, config, in_config, JSON_ARRAY));
    RSP_TRY(gather_members(g, map, in_map, JSON_ARRAY));
    if (json_length(in_config) >= 0 || json_length(in_map) >= 0) return RSP_OK;
    if (json_has(map, OLDER)) return gather_members(g, map, json_get(map, OLDER), JSON_ARRAY);
    return gather_members(g, config, json_get(config, OLDER), JSON_ARRAY);
}

static bool has_role(const gathering *g, const char *content) {
    for (int64_t i = 0; i < g->named; i++)
        if (strcmp(g->special.items[i].content, content) == 0) return true;
    return false;
}

/* Tokens with ids */

static rsp_status gather_decoder(gathering *g, json *decoder) {
    if (!json_is_object(decoder))
        return RSP_FAIL(RSP_INVALID,
                        TOKENIZER_CONFIG_FILE ": added_tokens_decoder must be an object of ids and tokens");
    JSON_EACH (decoder, member) {
        RSP_TRY(push(&g->numbered, TOKENIZER_CONFIG_FILE, member.value, strtoll(member.key, NULL, 10),
                     json_is_on(member.value, "special")));
    }
    return RSP_OK;
}

static bool is_token(json *value, const char *content) {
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
    JSON_EACH (g->files->added_tokens, member) {
        bool is_special = is_stated_special(g, member.key);
        token made = {member.key, .order = g->numbered.count, .is_special = is_special,
                      .is_normalized = !is_special};
        if (!json_as_integer(member.value, &made.id))
            return RSP_FAIL(RSP_INVALID,
                            ADDED_TOKENS_FILE ": the id of %.80s is %.40s; it must be an integer", member.key,
                            json_show(member.value));
        RSP_TRY(RSP_PUSH(g->numbered, made));
    }
    return RSP_OK;
}

static rsp_status gather_numbered(gathering *g, json *in_file) {
    json *decoder = json_get(g->files->config, "added_tokens_decoder");
    if (decoder) return gather_decoder(g, decoder);
    RSP_TRY(gather_older_file(g));
    for (int64_t i = 0; i < json_length(in_file); i++) {
        json *entry = json_at(in_file, i);
        RSP_TRY(push(&g->numbered, TOKENIZER_FILE, entry, json_integer_or(json_get(entry, "id"), 0),
                     json_is_on(entry, "special")));
    }
    return RSP_OK;
}

static int by_id(const void *left, const void *right) {
    const token *a = left, *b = right;
    return a->id != b->id ? (a->id > b->id) - (a->id < b->id) : (a->order > b->order) - (a->order < b->order);
}

/* Adding */

static json *vocabulary_id(const gathering *g, const char *content) {
    return json_get(json_get(json_get(g->root, "model"), "vocab"), content);
}

static rsp_status index_entry(gathering *g, json *entry) {
    const char *content = json_get_string(entry, "content");
    if (!content) return RSP_OK;
    g->next_id += !vocabulary_id(g, content);
    return json_set(g->by_content, content, json_retain(entry));
}

static rsp_status new_entry(gathering *g, const char *content, json **entry) {
    json *known = vocabulary_id(g, content);
    RSP_TRY(json_append(json_get(g->root, "added_tokens"), *entry = json_new(JSON_OBJECT)));
    RSP_TRY(json_set(*entry, "id", json_new_integer(json_integer_or(known, g->next_id))));
    RSP_TRY(json_set(*entry, "content", json_new_string(content)));
    return index_entry(g, *entry);
}

/* A token that is there already gets the new flags, but stays special. */
static rsp_status add(gathering *g, token t) {
    static const char *const FLAGS[] = {"single_word", "lstrip", "rstrip"};
    json *entry = json_get(g->by_content, t.content), *normalized = json_get(t.flags, "normalized");
    bool is_special = t.is_special || has_role(g, t.content);
    if (!t.content[0]) return RSP_OK;
    if (!entry) RSP_TRY(new_entry(g, t.content, &entry));
    RSP_TRY(
        json_set(entry, "normalized",
                 json_new_boolean(normalized ? json_is_true(normalized) : t.is_normalized || !is_special)));
    for (int64_t i = 0; i < RSP_COUNT(FLAGS); i++)
        RSP_TRY(json_set(entry, FLAGS[i], json_new_boolean(json_is_on(t.flags, FLAGS[i]))));
    return is_special ? json_set(entry, "special", json_new_boolean(true)) : RSP_OK;
}

/* Adds the special tokens that have no entry yet. If one is named twice, the later flags count. */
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
static rsp_status add_all(gathering *g, json *in_file) {
    if (g->class->pre_tokenizer || !in_file)
        RSP_TRY(json_set(g->root, "added_tokens", json_new(JSON_ARRAY)));
    else
        for (int64_t i = 0; i < json_length(in_file); i++) RSP_TRY(index_entry(g, json_at(in_file, i)));
    token *numbered = g->numbered.items;
    if (numbered) qsort(numbered, (size_t)g->numbered.count, sizeof *numbered, by_id);
    for (int64_t i = 0; numbered && i < g->numbered.count; i++)
        if (i + 1 == g->numbered.count || numbered[i + 1].id != numbered[i].id) RSP_TRY(add(g, numbered[i]));
    return add_special(g);
}

/* AutoTokenizer adds the tokens that have ids, in their order, and then the special ones that are still
 * missing. A token gets its id in the vocabulary or else the next free one, whatever id a file states. */
static rsp_status auto_tokens_add(json *root, const tokenizer_class *class, const tokenizer_files *files) {
    json *vocabulary = json_get(json_get(root, "model"), "vocab"), *in_file = json_get(root, "added_tokens");
    /* What is malformed is reported when the tokenizer is built. */
    if (!json_is_object(vocabulary) || (in_file && json_length(in_file) < 0)) return RSP_OK;
    gathering g = {class, files, root, .by_content = json_new(JSON_OBJECT), .next_id = json_size(vocabulary)};
    if (!g.by_content) return RSP_FAIL(RSP_NO_MEMORY, "out of memory for a tokenizer");
    json_retain(in_file); /* the tokens point into it */
    rsp_status status = gather_special(&g);
    if (status == RSP_OK) status = gather_numbered(&g, in_file);
    if (status == RSP_OK) status = add_all(&g, in_file);
    json_free(in_file);
    json_free(g.by_content);
    free(g.numbered.items);
    free(g.special.items);
    return status;
}

#define FILE_ONLY_ADVICE "--tokenizer-json-only reads " TOKENIZER_FILE " alone"

/* The class */

#define TEXT_END_TOKEN "<|endoftext|>"
#define GPT2_STEPS "{\"type\": \"ByteLevel\"}"
#define QWEN2_STEPS                                                                                   \
    "{\"type\": \"Sequence\", \"pretokenizers\": [{\"type\": \"Split\", \"behavior\": \"Isolated\", " \
    "\"pattern\": {\"Regex\": \""                                                                     \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?\\\\p{L}+|\\\\p{N}|"                  \
    " ?[^\\\\s\\\\p{L}\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|\\\\s+(?!\\\\S)|\\\\s+"             \
    "\"}}, {\"type\": \"ByteLevel\", \"use_regex\": false}]}"

enum { AS_THE_FILE, GPT2, GPT_NEOX, QWEN2 };

static const tokenizer_class CLASSES[] = {
    [AS_THE_FILE] = {.name = "TokenizersBackend"},
    [GPT2] = {"GPT2Tokenizer", GPT2_STEPS, .text_end = TEXT_END_TOKEN, .starts_with_text_end = true},
    [GPT_NEOX] = {"GPTNeoXTokenizer", GPT2_STEPS, TEXT_END_TOKEN, "<|padding|>", .has_nfc = true,
                  .starts_with_text_end = true},
    [QWEN2] = {"Qwen2Tokenizer", QWEN2_STEPS, TEXT_END_TOKEN, TEXT_END_TOKEN, .has_nfc = true,
               .resets_special_tokens = true},
    {"CodeGenTokenizer", GPT2_STEPS, .text_end = TEXT_END_TOKEN, .starts_with_text_end = true},
    {.name = "PreTrainedTokenizer"},
    {.name = "PythonBackend"},
    {.name = "LlamaTokenizer"}, /* with a byte-level file */
};

static const struct {
    const char *model_type;
    int class;
    bool overrules; /* the class that the files state */
} USUAL_CLASSES[] = {
    {"gpt2", GPT2, false},   {"gpt_neox", GPT_NEOX, false}, {"qwen2", QWEN2, true},
    {"qwen3", QWEN2, false}, {"olmo2", AS_THE_FILE, true},  {"mistral", AS_THE_FILE, true},
};

/* A name may end with "Fast". */
static bool is_class(const char *name, const tokenizer_class *class) {
    size_t length = strlen(class->name);
    return strncmp(name, class->name, length) == 0 && (!name[length] || strcmp(name + length, "Fast") == 0);
}

/* A class that comes with code of its own (auto_map) is not run by AutoTokenizer either. */
static rsp_status find_class(json *config, json *model_config, const tokenizer_class **class) {
    json *stated = json_get(config, "tokenizer_class");
    const char *name = json_as_text(stated ? stated : json_get(model_config, "tokenizer_class")).bytes;
    bool has_code = json_get(config, "auto_map");
    *class = &CLASSES[AS_THE_FILE];
    for (int64_t i = 0; i < RSP_COUNT(USUAL_CLASSES); i++)
        if (json_is_text(json_get(model_config, "model_type"), USUAL_CLASSES[i].model_type) &&
            (!name || (USUAL_CLASSES[i].overrules && !has_code)))
            return *class = &CLASSES[USUAL_CLASSES[i].class], RSP_OK;
    for (int64_t i = 0; name && i < RSP_COUNT(CLASSES); i++)
        if (is_class(name, &CLASSES[i])) return *class = &CLASSES[i], RSP_OK;
    if (!name || has_code) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED, "the tokenizer_class %.80s is not supported; " FILE_ONLY_ADVICE, name);
}

/* Settings that would change the ids, and are not implemented */

/* transformers fixes the pattern of Mistral's large tokenizers on request, unless version 5 saved them. */
static bool mends_pattern(json *config, json *model_config) {
    const char *version = json_get_string(model_config, "transformers_version");
    return json_is_on(config, "fix_mistral_regex") &&
           json_is_text(json_get(model_config, "model_type"), "mistral") &&
           (!version || strtol(version, NULL, 10) < 5);
}

static rsp_status check_settings(json *config, json *model_config) {
    static const char *const REFUSED[] = {"fast_tokenizer_files", "init_inputs", "gguf_file",
                                          "post_processor"};
    const char *name = mends_pattern(config, model_config) ? "fix_mistral_regex" : NULL;
    for (int64_t i = 0; i < RSP_COUNT(REFUSED); i++)
        if (json_get(config, REFUSED[i]) && json_length(json_get(config, REFUSED[i])) != 0) name = REFUSED[i];
    return name ? RSP_FAIL(RSP_UNSUPPORTED, "the setting %s is not supported; " FILE_ONLY_ADVICE, name)
                : RSP_OK;
}

/* The pipeline */

/* The first step of this type, also within sequences. */
static json *find_step(json *steps, const char *type) {
    json *members = json_get(steps, "pretokenizers"), *found = NULL;
    if (json_is_text(json_get(steps, "type"), type)) return steps;
    for (int64_t i = 0; !found && i < json_length(members); i++) found = find_step(json_at(members, i), type);
    return found;
}

static bool splits_words_as(json *steps, json *wanted) {
    json *bytes = find_step(steps, "ByteLevel"), *split = find_step(wanted, "Split");
    bool has_gpt2_pattern = !json_get(bytes, "use_regex") || json_is_on(bytes, "use_regex");
    if (!split) return has_gpt2_pattern;
    return json_equal(json_get(find_step(steps, "Split"), "pattern"), json_get(split, "pattern"));
}

/* Steps that the file has besides the class's are kept: the model was trained with them, and transformers
 * merely drops them. But each span that they split off would get a prefix space, so a file that lacks one is
 * replaced. */
static rsp_status apply_class(json *root, const tokenizer_class *class, json *config) {
    json *steps = json_get(root, "pre_tokenizer"), *bytes = find_step(steps, "ByteLevel");
    json *own;
    RSP_TRY(json_parse(class->name, span_of_string(class->pre_tokenizer), &own));
    bool adds_space = json_is_on(config, "add_prefix_space");
    if (bytes && splits_words_as(steps, own) && (!adds_space || json_is_on(bytes, "add_prefix_space")))
        json_free(own);
    else
        RSP_TRY(json_set(root, "pre_tokenizer", steps = own));
    RSP_TRY(json_set(find_step(steps, "ByteLevel"), "add_prefix_space", json_new_boolean(adds_space)));
    if (!class->has_nfc || json_get(root, "normalizer")) return RSP_OK;
    RSP_TRY(json_set(root, "normalizer", json_new(JSON_OBJECT)));
    return json_set(json_get(root, "normalizer"), "type", json_new_string("NFC"));
}

/* The vocabulary */

static rsp_status read_merges(const char *folder, json *merges) {
    byte_list text = {0};
    rsp_status status = text_read_file(PATH_IN(folder, MERGES_FILE), &text);
    for (char *rest = text.items, *line; status == RSP_OK && (line = strsep(&rest, "\n"));)
        if (line[0] && !string_starts_with(line, "#version"))
            status = json_append(merges, json_new_string(line));
    free(text.items);
    return status;
}

/* A class with a pipeline of its own can do with the older pair of files. */
static rsp_status read_vocabulary(const char *folder, const tokenizer_class *class, json **root) {
    json *vocabulary;
    const char *path = PATH_IN(folder, TOKENIZER_FILE);
    if (path_exists(path) || !class->pre_tokenizer || !folder_has(folder, VOCABULARY_FILE))
        return json_read_file(path, root);
    RSP_TRY(json_parse(path, span_of_string("{\"model\": {\"merges\": []}}"), root));
    RSP_TRY(folder_read_json(folder, VOCABULARY_FILE, &vocabulary));
    RSP_TRY(json_set(json_get(*root, "model"), "vocab", vocabulary));
    return read_merges(folder, json_get(json_get(*root, "model"), "merges"));
}

/* The folder */

/* The two older files count only if the config does not list the added tokens itself. */
static rsp_status read_files(const char *folder, tokenizer_files *files) {
    RSP_TRY(folder_read_json(folder, TOKENIZER_CONFIG_FILE, &files->config));
    if (json_get(files->config, "added_tokens_decoder")) return RSP_OK;
    RSP_TRY(folder_read_json(folder, SPECIAL_TOKENS_FILE, &files->special_tokens));
    return folder_read_json(folder, ADDED_TOKENS_FILE, &files->added_tokens);
}

static rsp_status describe(const char *folder, const tokenizer_files *files, json *model_config,
                           json **root) {
    const tokenizer_class *class;
    if (find_class(files->config, model_config, &class) != RSP_OK ||
        check_settings(files->config, model_config) != RSP_OK)
        return RSP_FAIL(RSP_UNSUPPORTED, "%s/" TOKENIZER_CONFIG_FILE ": %s", folder, rsp_last_error());
    RSP_TRY(read_vocabulary(folder, class, root));
    if (class->pre_tokenizer) RSP_TRY(apply_class(*root, class, files->config));
    rsp_status status = auto_tokens_add(*root, class, files);
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "%s/%s", folder, rsp_last_error());
}

rsp_status auto_tokenizer_describe(const char *folder, json **root, bool *splits_special) {
    tokenizer_files files = {0};
    json *model_config;
    rsp_status status;
    *root = NULL;
    RSP_TRY(folder_read_json(folder, CONFIG_FILE, &model_config));
    RSP_TRY_OR_DONE(read_files(folder, &files));
    *splits_special = json_is_on(files.config, "split_special_tokens");
    status = describe(folder, &files, model_config, root);
done:
    json_free(model_config);
    json_free(files.config);
    json_free(files.special_tokens);
    json_free(files.added_tokens);
    return status;
}
