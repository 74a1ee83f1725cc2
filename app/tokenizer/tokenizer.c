/* Builds a chain of steps from tokenizer.json. The tables here list everything that is implemented. */
#include "tokenizer/tokenizer.h"

#include "formats/model_folder.h"
#include "os/file.h"
#include "os/message.h"
#include "tokenizer/step.h"

enum { THE_TEXT = -1 };

struct tokenizer {
    step *chain;
    int32_list template; /* the ids that the post-processor adds, most often a BOS, and THE_TEXT among them */
    bool nfc;
    int byte_levels;
};

/* A kind of normalizer, pre-tokenizer or post-processor. */
typedef struct component {
    const char *type;
    rsp_status (*add)(tokenizer *made, json *settings); /* NULL if it changes no id */
    setting settings[6];
} component;

typedef struct section {
    const char *key;
    const char *members; /* where a Sequence lists its components */
    component components[3];
} section;

static rsp_status add_nfc(tokenizer *made, json *settings) {
    (void)settings;
    made->nfc = true;
    return add_rewrite(&made->chain, rewrite_nfc);
}

static rsp_status add_byte_level(tokenizer *made, json *settings) {
    static const char GPT2_WORDS[] =
        "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    made->byte_levels++;
    if (json_is_on(settings, "add_prefix_space")) RSP_TRY(add_rewrite(&made->chain, rewrite_leading_space));
    if (!json_get(settings, "use_regex") || json_is_on(settings, "use_regex"))
        RSP_TRY(add_split(&made->chain, GPT2_WORDS, false, "Isolated", false));
    return add_rewrite(&made->chain, rewrite_byte_alphabet);
}

static rsp_status add_digits(tokenizer *made, json *settings) {
    const char *behavior = json_is_on(settings, "individual_digits") ? "Isolated" : "Contiguous";
    return add_split(&made->chain, "\\p{N}", false, behavior, false);
}

static rsp_status add_pattern(tokenizer *made, json *settings) {
    json *pattern = json_get(settings, "pattern"), *literal = json_get(pattern, "String");
    byte_span expression = json_as_text(literal ? literal : json_get(pattern, "Regex"));
    const char *behavior = json_get_string(settings, "behavior");
    if (!expression.bytes || !behavior || (int64_t)strlen(expression.bytes) < expression.length)
        return RSP_FAIL(RSP_INVALID, "%.200s lacks a usable pattern or behavior", json_show(settings));
    return add_split(&made->chain, expression.bytes, literal, behavior, json_is_on(settings, "invert"));
}

static rsp_status add_slots(tokenizer *made, json *item, json *special_tokens) {
    if (json_is_text(json_get(json_get(item, "Sequence"), "id"), "A"))
        return RSP_PUSH(made->template, THE_TEXT);
    const char *name = json_as_text(json_get(json_get(item, "SpecialToken"), "id")).bytes;
    json *ids = name ? json_get(json_get(special_tokens, name), "ids") : NULL;
    if (json_length(ids) < 0)
        return RSP_FAIL(RSP_INVALID, "the template's %.80s is neither the text nor one of its special_tokens",
                        json_show(item));
    for (int64_t i = 0; i < json_length(ids); i++) {
        int32_t id;
        RSP_TRY(setting_as_id(json_at(ids, i), &id));
        RSP_TRY(RSP_PUSH(made->template, id));
    }
    return RSP_OK;
}

static rsp_status add_template_processing(tokenizer *made, json *settings) {
    json *items = json_get(settings, "single");
    if (made->template.capacity > 0)
        return RSP_FAIL(RSP_UNSUPPORTED, "a second TemplateProcessing is not supported");
    if (json_length(items) < 1)
        return RSP_FAIL(RSP_INVALID, "TemplateProcessing has no template for a single text");
    RSP_TRY(RSP_RESERVE(made->template, 1));
    for (int64_t i = 0; i < json_length(items); i++)
        RSP_TRY(add_slots(made, json_at(items, i), json_get(settings, "special_tokens")));
    return RSP_OK;
}

#define ANY(name) \
    { .key = (name) }
#define BYTE_LEVEL_SETTINGS \
    { ANY("type"), ANY("add_prefix_space"), ANY("trim_offsets"), ANY("use_regex") }

static const section NORMALIZER = {"normalizer", "normalizers", {{"NFC", add_nfc, {ANY("type")}}}};

static const section PRE_TOKENIZER = {
    "pre_tokenizer",
    "pretokenizers",
    {
        {"ByteLevel", add_byte_level, BYTE_LEVEL_SETTINGS},
        {"Digits", add_digits, {ANY("type"), ANY("individual_digits")}},
        {"Split", add_pattern, {ANY("type"), ANY("pattern"), ANY("behavior"), ANY("invert")}},
    },
};

static const section POST_PROCESSOR = {
    "post_processor",
    "processors",
    {
        {"ByteLevel", NULL, BYTE_LEVEL_SETTINGS},
        {"TemplateProcessing",
         add_template_processing,
         {ANY("type"), ANY("single"), ANY("pair"), ANY("special_tokens")}},
    },
};

static const setting MODEL_SETTINGS[] = {
    {"type", "\"BPE\""},
    {"dropout", "0.0"},
    {"byte_fallback", "false"},
    {"continuing_subword_prefix", "\"\""},
    {"end_of_word_suffix", "\"\""},
    ANY("vocab"),
    ANY("merges"),
    ANY("ignore_merges"),
    ANY("unk_token"),
    ANY("fuse_unk"),
    {0},
};

static const setting FILE_SETTINGS[] = {
    {"version", "\"1.0\""}, ANY("model"),   ANY("added_tokens"), ANY("normalizer"), ANY("pre_tokenizer"),
    ANY("post_processor"),  ANY("decoder"), ANY("truncation"),   ANY("padding"),    {0},
};

/* Left in the file by whoever called the tokenizer last. transformers turns them off too. */
static const char *const NOT_APPLIED[] = {"truncation", "padding"};

static rsp_status add_component(tokenizer *made, const section *part, json *settings) {
    json *type = json_get(settings, "type"), *members = json_get(settings, part->members);
    if (json_is_text(type, "Sequence") && json_length(members) >= 0) {
        for (int64_t i = 0; i < json_length(members); i++)
            RSP_TRY(add_component(made, part, json_at(members, i)));
        return RSP_OK;
    }
    for (int64_t i = 0; i < RSP_COUNT(part->components); i++) {
        const component *kind = &part->components[i];
        if (!kind->type || !json_is_text(type, kind->type)) continue;
        RSP_TRY(settings_check(kind->type, settings, kind->settings));
        return kind->add ? kind->add(made, settings) : RSP_OK;
    }
    return RSP_FAIL(RSP_UNSUPPORTED, "the %s %.80s is not supported", part->key,
                    json_show(type ? type : settings));
}

static rsp_status add_section(tokenizer *made, const section *part, json *root) {
    json *settings = json_get(root, part->key);
    return settings ? add_component(made, part, settings) : RSP_OK;
}

static rsp_status build(tokenizer *made, json *root, bool splits_special) {
    json *model = json_get(root, "model");
    RSP_TRY(settings_check("a tokenizer", root, FILE_SETTINGS));
    RSP_TRY(settings_check("a model", model, MODEL_SETTINGS));
    if (!json_is_object(json_get(model, "vocab")))
        return RSP_FAIL(RSP_INVALID, "the model has no vocab of tokens and their ids");

    RSP_TRY(add_section(made, &POST_PROCESSOR, root));
    if (made->template.capacity == 0) RSP_TRY(RSP_PUSH(made->template, THE_TEXT));
    RSP_TRY(add_added_tokens(&made->chain, root, (added_matching){.splits_special = splits_special}));
    RSP_TRY(add_section(made, &NORMALIZER, root));
    RSP_TRY(add_added_tokens(&made->chain, root, (added_matching){true, made->nfc, splits_special}));
    RSP_TRY(add_section(made, &PRE_TOKENIZER, root));
    if (made->byte_levels != 1)
        return RSP_FAIL(RSP_UNSUPPORTED, "BPE needs one ByteLevel pre_tokenizer, and this has %d",
                        made->byte_levels);
    return add_bpe(&made->chain, model);
}

static rsp_status load(tokenizer *made, const char *folder, bool file_only) {
    json *root = NULL;
    bool splits_special = false;
    rsp_status status;
    const char *path = PATH_IN(folder, TOKENIZER_FILE);
    RSP_TRY_OR_DONE(file_only ? json_read_file(path, &root)
                              : auto_tokenizer_describe(folder, &root, &splits_special));
    status = build(made, root, splits_special);
    if (status != RSP_OK) rsp_set_error("%s: %s", path_exists(path) ? path : folder, rsp_last_error());
    for (int64_t i = 0; status == RSP_OK && i < RSP_COUNT(NOT_APPLIED); i++)
        if (json_get(root, NOT_APPLIED[i])) message_print("%s: its %s is not applied", path, NOT_APPLIED[i]);
done:
    json_free(root);
    return status;
}

rsp_status tokenizer_load(const char *model_folder, bool file_only, tokenizer **loaded) {
    RSP_TRY(RSP_NEW(*loaded, 1));
    rsp_status status = load(*loaded, model_folder, file_only);
    if (status == RSP_OK) return RSP_OK;
    tokenizer_free(*loaded);
    *loaded = NULL;
    return RSP_FAIL(status, "%s; data with input_ids needs no tokenizer", rsp_last_error());
}

void tokenizer_free(tokenizer *encoder) {
    if (encoder) steps_free(encoder->chain), free(encoder->template.items);
    free(encoder);
}

rsp_status tokenizer_encode(tokenizer *encoder, byte_span text, unsigned holds, int32_list *ids) {
    unsigned side = TEXT_START;
    for (int64_t i = 0; i < encoder->template.count; i++) {
        int32_t id = encoder->template.items[i];
        if (id != THE_TEXT && holds & side) RSP_TRY(RSP_PUSH(*ids, id));
        if (id == THE_TEXT && text.length > 0) RSP_TRY(encoder->chain->run(encoder->chain, text, ids));
        if (id == THE_TEXT) side = TEXT_END;
    }
    return RSP_OK;
}

bool tokenizer_takes_parts(const tokenizer *encoder) {
    int64_t times = 0;
    for (int64_t i = 0; i < encoder->template.count; i++) times += encoder->template.items[i] == THE_TEXT;
    return times == 1;
}
