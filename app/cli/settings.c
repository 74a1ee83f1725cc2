#include "cli/settings.h"

#include "io/text.h"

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

/* As "seq-len", "seq_len" or "--seq-len". */
static bool names(const char *key, const option *entry) {
    const char *name = key_of(entry);
    if (strncmp(key, "--", 2) == 0) key += 2;
    for (; *name && (*key == *name || (*key == '_' && *name == '-')); name++) key++;
    return !*name && !*key;
}

static rsp_status set_from_json(const option *entry, json_object *value, options *given) {
    bool is_boolean = json_object_is_type(value, json_type_boolean);
    byte_span text = json_as_text(value);
    if (entry->kind == OPTION_SWITCH && is_boolean)
        return json_object_get_boolean(value) ? option_set(entry, NULL, given) : RSP_OK;
    if (entry->kind == OPTION_SWITCH || is_boolean || !value || json_length(value) >= 0 ||
        (json_object_is_type(value, json_type_object) && entry->field != offsetof(options, rope.scaling)) ||
        (text.bytes && (int64_t)strlen(text.bytes) < text.length))
        return RSP_FAIL(RSP_INVALID, "%s takes %s, not %.60s", key_of(entry),
                        entry->kind == OPTION_SWITCH ? "true or false" : "a string or a number",
                        json_show(value));
    return option_set(entry, text.bytes ? text.bytes : json_show(value), given);
}

static rsp_status read_file(json_object *file, unsigned subcommand, char *const *words, options *given) {
    bool *is_set = given->is_set;
    json_object_object_foreach (file, key, value) {
        const option *entry = OPTIONS;
        while (entry->name && !(option_is_taken(entry, subcommand) && names(key, entry))) entry++;
        if (!entry->name || entry->field == offsetof(options, config))
            return RSP_FAIL(RSP_INVALID, "unknown option '%.80s'", key);
        if (!value || (entry->is_list && json_length(value) == 0) || option_is_given(entry, words)) continue;
        if (is_set[entry - OPTIONS]) return RSP_FAIL(RSP_INVALID, "%s is given twice", key_of(entry));
        is_set[entry - OPTIONS] = true;
        bool has_many = entry->is_list && json_length(value) > 0;
        for (int64_t i = 0; i < (has_many ? json_length(value) : 1); i++)
            RSP_TRY(set_from_json(entry, has_many ? json_at(value, i) : value, given));
    }
    return RSP_OK;
}

rsp_status settings_read(json_object *file, const char *path, unsigned subcommand, char *const *words,
                         options *given) {
    if (file && read_file(file, subcommand, words, given) != RSP_OK)
        return RSP_FAIL(RSP_INVALID, "%s: %s", path, rsp_last_error());
    for (const option *entry = OPTIONS; entry->name; entry++)
        given->is_set[entry - OPTIONS] |= option_is_taken(entry, subcommand) && option_is_given(entry, words);
    given->config_out = json_as_text(json_get(file, "out")).bytes;
    return arguments_complete(OPTIONS, subcommand, words, given->is_set, given);
}

/* Writing */

/* A path may have bytes that JSON cannot hold. */
static json_object *new_text(const char *text) {
    char *copy;
    if (string_copy(&copy, text) != RSP_OK) return NULL;
    byte_span all = {copy, (int64_t)strlen(copy)};
    for (int64_t at = 0, bytes; at < all.length; at += bytes)
        if ((bytes = text_decode(all, at, &(int32_t){0})) < 0) copy[at] = '?', bytes = 1;
    json_object *made = json_object_new_string(copy);
    free(copy);
    return made;
}

static json_object *new_real(double real) {
    char text[32];
    snprintf(text, sizeof text, "%.15g", real);
    if (strtod(text, NULL) != real) snprintf(text, sizeof text, "%.17g", real);
    return json_object_new_double_s(real, text);
}

static json_object *new_value(const option *entry, const void *value) {
    switch (entry->kind) {
    case OPTION_TEXT: return new_text(*(const char *const *)value);
    case OPTION_INTEGER: return json_object_new_int64(*(const int64_t *)value);
    case OPTION_REAL: return new_real(*(const double *)value);
    case OPTION_CHOICE: return json_object_new_string(entry->choices[*(const int *)value]);
    default: return json_object_new_boolean(*(const bool *)value);
    }
}

/* Its hash is 0 for an option that has no default and was not given. */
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

static rsp_status write_option(const option *entry, const options *given, json_object *all) {
    if (!entry->default_value && entry->kind != OPTION_SWITCH && check_item_of(entry, given).hash == 0)
        return RSP_OK;
    if (!entry->is_list) return json_set(all, key_of(entry), new_value(entry, value_of(entry, given, 0)));
    RSP_TRY(json_set(all, key_of(entry), json_object_new_array()));
    for (int64_t i = 0; i < count_of(entry, given); i++)
        RSP_TRY(json_append(json_get(all, key_of(entry)), new_value(entry, value_of(entry, given, i))));
    return RSP_OK;
}

rsp_status settings_make(const options *given, unsigned subcommand, json_object **made) {
    *made = json_object_new_object();
    for (const option *entry = OPTIONS; entry->name; entry++)
        if (option_is_taken(entry, subcommand) && entry->scope != OF_CALL &&
            entry->field != offsetof(options, config))
            RSP_TRY(write_option(entry, given, *made));
    return RSP_OK;
}

/* Resuming */

/* Those whose default is not what the earliest runs did. Each is a switch or an integer. */
static const char *const INHERITED[] = {"conventions", "no-dropout", "no-adapter", "tokenizer-json-only"};

rsp_status settings_inherit(rsp_group *group, json_object *earlier, options *given) {
    for (int64_t i = 0; i < RSP_COUNT(INHERITED); i++) {
        const option *entry = OPTIONS;
        while (!names(INHERITED[i], entry)) entry++;
        json_object *value = given->is_set[entry - OPTIONS] ? NULL : json_get(earlier, INHERITED[i]);
        RSP_TRY(rsp_group_agree(group, value ? set_from_json(entry, value, given) : RSP_OK));
        int64_t bytes = entry->kind == OPTION_SWITCH ? sizeof(bool) : sizeof(int64_t);
        if (group) RSP_TRY(rsp_broadcast(group, (char *)given + entry->field, bytes));
    }
    return RSP_OK;
}

/* Comparing */

rsp_status settings_agree(rsp_group *group, const options *given, unsigned subcommand) {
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

static const char *show(json_object *settings, const option *entry) {
    json_object *value = json_get(settings, key_of(entry));
    return value ? json_show(value) : "not given";
}

rsp_status settings_compare(const options *given, json_object *earlier, const char *path) {
    options before = {0};
    RSP_TRY(settings_read(earlier, path, TRAIN, (char *[]){NULL}, &before));
    for (const option *entry = OPTIONS; entry->name; entry++) {
        if (!option_is_taken(entry, TRAIN) || entry->scope != OF_RESULT) continue;
        if (check_item_of(entry, given).hash == check_item_of(entry, &before).hash) continue;
        json_object *now;
        if (settings_make(given, TRAIN, &now) == RSP_OK)
            rsp_set_error("%s is %.80s, but in %s it is %.80s", entry->name, show(now, entry), path,
                          show(earlier, entry));
        json_object_put(now);
        return RSP_INVALID;
    }
    return RSP_OK;
}
