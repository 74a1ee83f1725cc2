/* Converts options from and to JSON, and compares them between ranks and with a checkpoint's. */
#include "formats/text.h"
#include "options/options.h"

static const char *key_of(const option *entry) { return entry->name + strlen("--"); }

static int64_t count_of(const option *entry, const options *given) {
    return entry->is_list ? ((const value_list *)((const char *)given + entry->field))->count : 1;
}

static const void *value_of(const option *entry, const options *given, int64_t index) {
    const void *field = (const char *)given + entry->field;
    const value_list *list = field;
    if (!entry->is_list) return field;
    return entry->kind == OPTION_TEXT ? (const void *)&list->texts[index] : &list->reals[index];
}

/* Reading */

/* A key may be written as "seq-len", "seq_len" or "--seq-len". */
static bool names(const char *key, const option *entry) {
    const char *name = key_of(entry);
    if (strncmp(key, "--", 2) == 0) key += 2;
    for (; *name && (*key == *name || (*key == '_' && *name == '-')); name++) key++;
    return !*name && !*key;
}

static rsp_status set_from_json(const option *entry, json *value, options *given) {
    bool is_boolean = json_type_of(value) == JSON_BOOLEAN;
    byte_span text = json_as_text(value);
    if (entry->kind == OPTION_SWITCH && is_boolean)
        return json_is_true(value) ? option_set(entry, NULL, given) : RSP_OK;
    if (entry->kind == OPTION_SWITCH || is_boolean || !value || json_length(value) >= 0 ||
        (json_is_object(value) && entry->field != offsetof(options, rope.scaling)) ||
        (text.bytes && (int64_t)strlen(text.bytes) < text.length))
        return RSP_FAIL(RSP_INVALID, "%s takes %s, not %.60s", key_of(entry),
                        entry->kind == OPTION_SWITCH ? "true or false" : "a string or a number",
                        json_show(value));
    if (text.bytes) return option_set(entry, text.bytes, given);
    byte_list printed = {0};
    rsp_status status = json_print(value, false, &printed);
    if (status == RSP_OK) status = RSP_PUSH(given->printed, printed.items);
    return status == RSP_OK ? option_set(entry, printed.items, given) : (free(printed.items), status);
}

static rsp_status read_file(json *file, unsigned subcommand, char *const *words, options *given) {
    bool *is_set = given->is_set;
    JSON_EACH (file, member) {
        const option *entry = OPTIONS;
        while (entry->name && !(option_is_taken(entry, subcommand) && names(member.key, entry))) entry++;
        if (!entry->name || entry->field == offsetof(options, config))
            return RSP_FAIL(RSP_INVALID, "unknown option '%.80s'", member.key);
        if (!member.value || (entry->is_list && json_length(member.value) == 0) ||
            option_is_given(entry, words))
            continue;
        if (is_set[entry - OPTIONS]) return RSP_FAIL(RSP_INVALID, "%s is given twice", key_of(entry));
        is_set[entry - OPTIONS] = true;
        bool has_many = entry->is_list && json_length(member.value) > 0;
        for (int64_t i = 0; i < (has_many ? json_length(member.value) : 1); i++)
            RSP_TRY(set_from_json(entry, has_many ? json_at(member.value, i) : member.value, given));
    }
    return RSP_OK;
}

rsp_status settings_read(json *file, const char *path, unsigned subcommand, char *const *words,
                         options *given) {
    if (file && read_file(file, subcommand, words, given) != RSP_OK)
        return RSP_FAIL(RSP_INVALID, "%s: %s", path, rsp_last_error());
    for (const option *entry = OPTIONS; entry->name; entry++)
        given->is_set[entry - OPTIONS] |= option_is_taken(entry, subcommand) && option_is_given(entry, words);
    given->config_out = json_get_string(file, "out");
    return arguments_complete(OPTIONS, subcommand, words, given->is_set, given);
}

/* Writing */

/* A path may have bytes that JSON cannot hold. */
static json *new_text(const char *text) {
    char *copy;
    if (string_copy(&copy, text) != RSP_OK) return NULL;
    byte_span all = {copy, (int64_t)strlen(copy)};
    for (int64_t at = 0, bytes; at < all.length; at += bytes)
        if ((bytes = text_decode(all, at, &(int32_t){0})) < 0) copy[at] = '?', bytes = 1;
    json *made = json_new_string(copy);
    free(copy);
    return made;
}

static json *new_real(double real) {
    const char *digits = FORMAT(32, "%.15g", real);
    return json_new_number(strtod(digits, NULL) == real ? digits : FORMAT(32, "%.17g", real));
}

static json *new_value(const option *entry, const void *value) {
    switch (entry->kind) {
    case OPTION_TEXT: return new_text(*(const char *const *)value);
    case OPTION_INTEGER: return json_new_integer(*(const int64_t *)value);
    case OPTION_REAL: return new_real(*(const double *)value);
    case OPTION_CHOICE: return json_new_string(entry->choices[*(const int *)value]);
    default: return json_new_boolean(*(const bool *)value);
    }
}

/* The hash is 0 for an option that has no default and was not given. */
static rsp_check_item check_item_of(const option *entry, const options *given) {
    rsp_check_item item = {entry->name, RSP_ITEM_HASH, .hash = 0};
    for (int64_t i = 0; i < count_of(entry, given); i++) {
        const void *value = value_of(entry, given, i);
        const char *text = entry->kind == OPTION_TEXT ? *(const char *const *)value : NULL;
        if (entry->kind == OPTION_INTEGER)
            return (rsp_check_item){entry->name, RSP_ITEM_INTEGER, .integer = *(const int64_t *)value};
        if (entry->kind == OPTION_REAL && !entry->is_list)
            return (rsp_check_item){entry->name, RSP_ITEM_REAL, .real = *(const double *)value};
        if (entry->kind == OPTION_REAL) item.hash = rsp_hash_bytes(item.hash, value, sizeof(double));
        if (entry->kind == OPTION_CHOICE) item.integer = *(const int *)value;
        if (entry->kind == OPTION_SWITCH) item.integer = *(const bool *)value;
        if (text)
            item.hash =
                rsp_hash_bytes(item.hash, text, entry->scope == OF_RESULT ? (int64_t)strlen(text) : 0);
    }
    return item;
}

static rsp_status write_option(const option *entry, const options *given, json *all) {
    if (entry->follows_device && !given->is_set[entry - OPTIONS]) return RSP_OK;
    if (!entry->default_value && entry->kind != OPTION_SWITCH && check_item_of(entry, given).hash == 0)
        return RSP_OK;
    if (!entry->is_list) return json_set(all, key_of(entry), new_value(entry, value_of(entry, given, 0)));
    RSP_TRY(json_set(all, key_of(entry), json_new(JSON_ARRAY)));
    for (int64_t i = 0; i < count_of(entry, given); i++)
        RSP_TRY(json_append(json_get(all, key_of(entry)), new_value(entry, value_of(entry, given, i))));
    return RSP_OK;
}

rsp_status settings_make(const options *given, unsigned subcommand, json **made) {
    *made = json_new(JSON_OBJECT);
    for (const option *entry = OPTIONS; entry->name; entry++)
        if (option_is_taken(entry, subcommand) && entry->scope != OF_CALL &&
            entry->field != offsetof(options, config))
            RSP_TRY(write_option(entry, given, *made));
    return RSP_OK;
}

/* Resuming */

/* The options whose default differs from what early versions did. Each is a switch or an integer. */
static const char *const INHERITED[] = {"conventions", "no-dropout", "no-adapter", "tokenizer-json-only"};

rsp_status settings_inherit(rsp_group *group, json *earlier, options *given) {
    for (int64_t i = 0; i < RSP_COUNT(INHERITED); i++) {
        const option *entry = OPTIONS;
        while (!names(INHERITED[i], entry)) entry++;
        json *value = given->is_set[entry - OPTIONS] ? NULL : json_get(earlier, INHERITED[i]);
        RSP_TRY(rsp_group_agree(group, value ? set_from_json(entry, value, given) : RSP_OK));
        int64_t bytes = entry->kind == OPTION_SWITCH ? sizeof(bool) : sizeof(int64_t);
        if (group) RSP_TRY(rsp_broadcast(group, (char *)given + entry->field, bytes));
    }
    return RSP_OK;
}

/* Comparing */

rsp_status settings_check_ranks(rsp_group *group, const options *given, unsigned subcommand) {
    for (const option *entry = OPTIONS; entry->name;) {
        rsp_check_item items[RSP_MAX_CHECK_ITEMS];
        int64_t count = 0;
        for (; entry->name && count < RSP_MAX_CHECK_ITEMS; entry++)
            if (option_is_taken(entry, subcommand) && entry->scope != OF_RANK)
                items[count++] = check_item_of(entry, given);
        RSP_TRY(rsp_check_consistency(group, RSP_OK, items, count));
    }
    return RSP_OK;
}

static rsp_status compare_options(const options *given, const options *before, json *earlier,
                                  const char *path) {
    for (const option *entry = OPTIONS; entry->name; entry++) {
        if (!option_is_taken(entry, TRAIN) || entry->scope != OF_RESULT) continue;
        if (check_item_of(entry, given).hash == check_item_of(entry, before).hash) continue;
        json *now;
        rsp_status status = settings_make(given, TRAIN, &now);
        json *values[] = {json_get(now, key_of(entry)), json_get(earlier, key_of(entry))};
        if (status == RSP_OK)
            rsp_set_error("%s is %.80s, but in %s it is %.80s", entry->name,
                          values[0] ? json_show(values[0]) : "not given", path,
                          values[1] ? json_show(values[1]) : "not given");
        json_free(now);
        return RSP_INVALID;
    }
    return RSP_OK;
}

rsp_status settings_compare(const options *given, json *earlier, const char *path) {
    options before = {0};
    rsp_status status = settings_read(earlier, path, TRAIN, (char *[]){NULL}, &before);
    if (status == RSP_OK) status = compare_options(given, &before, earlier, path);
    string_list_free(&before.printed);
    return status;
}
