#include "io/tokenizer/auto_tokenizer.h"

#include "io/model_files.h"
#include "io/text.h"
#include "io/tokenizer/step.h"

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

/* transformers mends the pattern of Mistral's large tokenizers on request, unless version 5 has saved them.
 */
static bool mends_pattern(json *config, json *model_config) {
    const char *version = json_as_text(json_get(model_config, "transformers_version")).bytes;
    return setting_is_on(config, "fix_mistral_regex") &&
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
    bool has_gpt2_pattern = !json_get(bytes, "use_regex") || setting_is_on(bytes, "use_regex");
    if (!split) return has_gpt2_pattern;
    return json_equal(json_get(find_step(steps, "Split"), "pattern"), json_get(split, "pattern"));
}

/* Steps that the file has besides the class's are kept: the model was trained with them, and transformers
 * merely drops them. They would get a prefix space for each of their pieces, though, so a file that lacks it
 * is replaced. */
static rsp_status apply_class(json *root, const tokenizer_class *class, json *config) {
    json *steps = json_get(root, "pre_tokenizer"), *bytes = find_step(steps, "ByteLevel");
    json *own;
    RSP_TRY(json_parse(class->name, span_of_string(class->pre_tokenizer), &own));
    bool adds_space = setting_is_on(config, "add_prefix_space");
    if (bytes && splits_words_as(steps, own) && (!adds_space || setting_is_on(bytes, "add_prefix_space")))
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
    char path[PATH_MAX];
    byte_list text = {0};
    rsp_status status;
    RSP_TRY(path_join(path, folder, MERGES_FILE));
    RSP_TRY_OR_DONE(text_read_file(path, &text));
    for (char *rest, *line = strtok_r(text.items, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
        if (strncmp(line, "#version", strlen("#version")) != 0)
            RSP_TRY_OR_DONE(json_append(merges, json_new_string(line)));
done:
    free(text.items);
    return status;
}

/* A class with a pipeline of its own can do with the older pair of files. */
static rsp_status read_vocabulary(const char *folder, const tokenizer_class *class, json **root) {
    char path[PATH_MAX];
    json *vocabulary;
    RSP_TRY(path_join(path, folder, TOKENIZER_FILE));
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
    *splits_special = setting_is_on(files.config, "split_special_tokens");
    status = describe(folder, &files, model_config, root);
done:
    json_free(model_config);
    json_free(files.config);
    json_free(files.special_tokens);
    json_free(files.added_tokens);
    return status;
}
