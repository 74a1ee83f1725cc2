/* Gives each field of a record its meaning, and refuses unknown fields that seem to describe the tokens. */
#include "data/fields.h"

#include <fnmatch.h>
#include <stdio.h>

enum { NAME_BYTES = 256, CLEAR_CASE = 64 };

#define WAY_OUT "say what it is with --field %.80s=MEANING, or that it is harmless with --field %.80s=ignore"

static const struct table_row {
    const char *pattern;
    field_meaning meaning;
    const char *meaning_name;
} TABLE[] = {
#include "field_table.h"
};

/* Names */

static field_meaning meaning_named(const char *name) {
    for (const struct table_row *row = TABLE; row < TABLE + RSP_COUNT(TABLE); row++)
        if (strcmp(name, row->meaning_name) == 0 || strcmp(name, row->pattern) == 0) return row->meaning;
    return FIELD_UNKNOWN;
}

rsp_status fields_check_renamings(const record_fields *all) {
    for (int64_t i = 0; i < all->renaming_count; i++) {
        const char *equals = strrchr(all->renamings[i], '=');
        if (!equals || equals == all->renamings[i] || meaning_named(equals + 1) == FIELD_UNKNOWN)
            return RSP_FAIL(
                RSP_INVALID,
                "--field takes NAME=ignore, or NAME=MEANING with a field that ringspan knows, such "
                "as text, loss_mask or old_logprobs, not '%.80s'",
                all->renamings[i]);
    }
    return RSP_OK;
}

static field_meaning meaning_in_first_conventions(const char *name) {
    static const char *const NAMES[] = {"input_ids",    "text",         "labels",    "prompt_ids",
                                        "response_ids", "loss_mask",    "advantage", "reward",
                                        "old_logprobs", "ref_logprobs", "group",     NULL};
    return string_is_among(name, NAMES) ? meaning_named(name) : FIELD_IGNORE;
}

static field_meaning look_up(const record_fields *all, const char *name) {
    for (int64_t i = 0; i < all->renaming_count; i++) {
        const char *equals = strrchr(all->renamings[i], '=');
        const char *pattern =
            FORMAT(NAME_BYTES, "%.*s", (int)(equals - all->renamings[i]), all->renamings[i]);
        if (strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0) return meaning_named(equals + 1);
    }
    if (all->has_first_conventions) return meaning_in_first_conventions(name);
    for (const struct table_row *row = TABLE; row < TABLE + RSP_COUNT(TABLE); row++)
        if (fnmatch(row->pattern, name, FNM_CASEFOLD) == 0) return row->meaning;
    return FIELD_UNKNOWN;
}

static rsp_status find_history(record_fields *all, const char *name, field_history **found) {
    int64_t number;
    RSP_TRY(interner_number(&all->names, span_of_string(name), &number));
    if (number == all->histories.count)
        RSP_TRY(RSP_PUSH(all->histories, (field_history){.meaning = look_up(all, name)}));
    *found = &all->histories.items[number];
    return RSP_OK;
}

void fields_free(record_fields *all) {
    for (int64_t i = 0; i < all->histories.count; i++) free(all->histories.items[i].complaint);
    free(all->histories.items);
    free(all->own.items);
    interner_free(&all->names);
}

/* One record */

rsp_status fields_take(record_fields *all, json *record) {
    all->own.count = 0;
    RSP_TRY(RSP_RESERVE(all->own, 1)); /* so that loops over it have an end to point to */
    JSON_EACH (record, member) {
        field_history *known;
        RSP_TRY(find_history(all, member.key, &known));
        if (member.value && known->meaning != FIELD_IGNORE)
            RSP_TRY(RSP_PUSH(all->own, (field){member.key, member.value, known->meaning}));
    }
    return RSP_OK;
}

field fields_find(const record_fields *all, field_meaning meaning) {
    for (int64_t i = 0; i < all->own.count; i++)
        if (all->own.items[i].meaning == meaning) return all->own.items[i];
    const struct table_row *row = TABLE;
    while (row + 1 < TABLE + RSP_COUNT(TABLE) && row->meaning != meaning) row++;
    return (field){row->meaning_name, NULL, meaning};
}

rsp_status fields_find_one(const record_fields *all, field_meaning meaning, field *found) {
    *found = fields_find(all, meaning);
    EACH_FIELD (other, *all)
        if (other->meaning == meaning && !json_equal(other->value, found->value))
            return RSP_FAIL(
                RSP_INVALID,
                "%.80s and %.80s mean the same, but differ; leave one out with --field %.80s=ignore",
                found->name, other->name, other->name);
    return RSP_OK;
}

rsp_status field_refuse(field f, const char *cause) {
    return RSP_FAIL(RSP_INVALID, "%.80s %s; " WAY_OUT, f.name, cause, f.name, f.name);
}

bool field_as_number(json *value, double *number) {
    if (json_type_of(value) != JSON_BOOLEAN) return json_as_real(value, number);
    *number = json_is_true(value);
    return true;
}

bool field_holds_numbers(json *value) {
    json *first = json_at(value, 0);
    return field_as_number(first, &(double){0}) || (json_length(first) > 0 && field_holds_numbers(first));
}

/* Shapes */

/* Also counts a list that is stored as JSON inside a string, as spreadsheets do. */
static int64_t count_items(json *list) {
    byte_span text = json_as_text(list);
    int64_t commas = 0;
    if (!text.bytes || text.bytes[0] != '[') return json_length(list);
    for (int64_t i = 0; i < text.length; i++) commas += text.bytes[i] == ',';
    return commas + 1;
}

/* Says how the list's length matches the record's tokens, or returns NULL if it does not. */
static const char *resemblance_of(json *list, record_shape shape) {
    int64_t length = count_items(list), response = shape.prompt ? shape.tokens - shape.prompt : -1;
    double last = 0, sum = 0;
    bool is_numeric = field_as_number(json_at(list, 0), &(double){0}), rises = true;
    if ((length == shape.tokens || length == response) && (is_numeric || length > 1))
        return "has a value for each token";
    if (is_numeric && length > 1 && length == shape.tokens - 1) return "has a value for each target";
    for (int64_t i = 0, next; i < length; i++) {
        if (!json_as_integer(json_at(list, i), &next) || next < 0) return NULL;
        rises &= (double)next >= last, last = (double)next, sum += last;
    }
    bool divides = length > 1 && (sum == (double)shape.tokens || (rises && last == (double)shape.tokens));
    return divides && shape.tokens > 0 ? "divides the tokens into parts" : NULL;
}

static rsp_status note_list(field_history *known, const char *name, json *list, record_shape shape) {
    bool is_one_row = json_length(list) == 1 && json_length(json_at(list, 0)) > 0;
    const char *resemblance = resemblance_of(is_one_row ? json_at(list, 0) : list, shape);
    known->fits += resemblance != NULL, known->misfits += resemblance == NULL;
    if (resemblance && known->fits == CLEAR_CASE && known->misfits == 0)
        return field_refuse((field){.name = name}, resemblance);
    if (!resemblance || known->complaint) return RSP_OK;
    const char *complaint =
        FORMAT(RSP_ERROR_BYTES, "%.200s:%" PRId64 ": %.80s %s, and would not be used; " WAY_OUT, shape.file,
               shape.line, name, resemblance, name, name);
    return string_copy(&known->complaint, complaint);
}

static rsp_status note_value(record_fields *all, const char *name, json *value, record_shape shape);

/* A field inside another, or inside a list of others, is named as "meta.mask". */
static rsp_status note_members(record_fields *all, const char *name, json *object, record_shape shape) {
    JSON_EACH (object, member) {
        double number = 1;
        field_history *known;
        const char *path = FORMAT(NAME_BYTES, "%s.%s", name, member.key);
        field_as_number(member.value, &number);
        if (number == 0 || field_holds_numbers(member.value)) {
            RSP_TRY(find_history(all, member.key, &known));
            if (known->meaning == FIELD_LOSS_MASK && look_up(all, path) != FIELD_IGNORE)
                return field_refuse((field){.name = path}, FIELD_IS_UNCLEAR);
        }
        RSP_TRY(note_value(all, path, member.value, shape));
    }
    return RSP_OK;
}

static rsp_status note_value(record_fields *all, const char *name, json *value, record_shape shape) {
    field_history *known;
    bool is_object = json_is_object(value);
    if (!is_object && count_items(value) <= 0) return RSP_OK;
    RSP_TRY(find_history(all, name, &known));
    if (known->meaning == FIELD_IGNORE) return RSP_OK;
    if (is_object) return note_members(all, name, value, shape);
    RSP_TRY(note_list(known, name, value, shape));
    for (int64_t i = 0; json_is_object(json_at(value, i)); i++)
        RSP_TRY(note_members(all, name, json_at(value, i), shape));
    return RSP_OK;
}

/* The fields that are read, or that repeat what is read, as a chat does beside its token ids. */
static const bool IS_ACCOUNTED_FOR[FIELD_MEANINGS] = {
    [FIELD_INPUT_IDS] = true,    [FIELD_TEXT] = true,           [FIELD_LABELS] = true,
    [FIELD_SHIFT_LABELS] = true, [FIELD_ATTENTION_MASK] = true, [FIELD_LOSS_MASK] = true,
    [FIELD_LENGTHS] = true,      [FIELD_CU_SEQ_LENS] = true,    [FIELD_SEQ_IDX] = true,
    [FIELD_POSITION_IDS] = true, [FIELD_TOKEN_TYPE_IDS] = true, [FIELD_PROMPT_IDS] = true,
    [FIELD_PROMPT_MASK] = true,  [FIELD_RESPONSE_IDS] = true,   [FIELD_OLD_LOGPROBS] = true,
    [FIELD_REF_LOGPROBS] = true, [FIELD_MESSAGES] = true,       [FIELD_TOOLS] = true,
};

rsp_status fields_note_unknown(record_fields *all, record_shape shape) {
    EACH_FIELD (f, *all)
        if (!IS_ACCOUNTED_FOR[f->meaning] && !all->has_first_conventions)
            RSP_TRY(note_value(all, f->name, f->value, shape));
    return RSP_OK;
}

rsp_status fields_check_unknown(const record_fields *all) {
    for (int64_t i = 0; i < all->histories.count; i++) {
        const field_history *known = &all->histories.items[i];
        if (known->fits > 0 && known->fits >= known->misfits)
            return RSP_FAIL(RSP_INVALID, "%s", known->complaint);
    }
    return RSP_OK;
}
