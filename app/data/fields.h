/* Declares what a record's fields mean, by the table in python/ringspan/fields.txt and the user's --field. A
 * field that neither names is metadata, unless its shape shows that it describes the tokens. */
#ifndef APP_DATA_FIELDS_H
#define APP_DATA_FIELDS_H

#include "data/interner.h"
#include "formats/json.h"

typedef enum field_meaning {
    FIELD_UNKNOWN,
    FIELD_INPUT_IDS,
    FIELD_INPUTS_EMBEDS,
    FIELD_TEXT,
    FIELD_LABELS,
    FIELD_SHIFT_LABELS,
    FIELD_ATTENTION_MASK,
    FIELD_LOSS_MASK,
    FIELD_MASKED,
    FIELD_LABEL,
    FIELD_PROMPT_LENGTH,
    FIELD_LENGTHS,
    FIELD_CU_SEQ_LENS,
    FIELD_SEQ_IDX,
    FIELD_POSITION_IDS,
    FIELD_TOKEN_TYPE_IDS,
    FIELD_PROMPT_IDS,
    FIELD_PROMPT_MASK,
    FIELD_RESPONSE_IDS,
    FIELD_OLD_LOGPROBS,
    FIELD_REF_LOGPROBS,
    FIELD_ADVANTAGE,
    FIELD_REWARD,
    FIELD_GROUP,
    FIELD_MESSAGES,
    FIELD_PROMPT,
    FIELD_COMPLETION,
    FIELD_SYSTEM,
    FIELD_TOOLS,
    FIELD_CHAT_TEMPLATE,
    FIELD_TEMPLATE_INPUT,
    FIELD_REASONING,
    FIELD_RESPONSE,
    FIELD_CONTEXT,
    FIELD_ANSWER,
    FIELD_PREFERENCE,
    FIELD_MEDIA,
    FIELD_RECIPE,
    FIELD_MODEL_ARGUMENT,
    FIELD_IGNORE,
    FIELD_UNCLEAR,
    FIELD_MEANINGS,
} field_meaning;

typedef struct field {
    const char *name;
    json *value; /* NULL if the record has no such field */
    field_meaning meaning;
} field;

/* What all records so far have shown about one field name. */
typedef struct field_history {
    field_meaning meaning;
    int64_t fits, misfits; /* how often it was a list that could describe the tokens, and how often not */
    char *complaint;       /* the error message for the first record where it could */
} field_history;

/* Starts zeroed, but for the user's renamings, which are "NAME=MEANING" or "NAME=ignore". */
typedef struct record_fields {
    const char *const *renamings;
    int64_t renaming_count;
    bool has_first_conventions; /* knows only the names that conventions 1 do */
    interner names;             /* numbers the next */
    RSP_LIST(field_history) histories;
    RSP_LIST(field) own; /* the current record's fields, without those that are null or ignored */
} record_fields;

#define EACH_FIELD(f, all) \
    for (const field *(f) = (all).own.items; (f) < (all).own.items + (all).own.count; (f)++)

rsp_status fields_check_renamings(const record_fields *all);
void fields_free(record_fields *all);

/* Fills `own`, which points into `record`. */
rsp_status fields_take(record_fields *all, json *record);

/* Finds the record's first field with that meaning. */
field fields_find(const record_fields *all, field_meaning meaning);

/* The same, but fails if a second field with that meaning has another value. */
rsp_status fields_find_one(const record_fields *all, field_meaning meaning, field *found);

/* Fails with a message that says what is wrong with a field, and how to ignore it. */
rsp_status field_refuse(field f, const char *cause);

/* Whether a value is a number or a boolean, which counts as 0 or 1. */
bool field_as_number(json *value, double *number);

/* Whether a value is a list of numbers or booleans, or a list of such lists. */
bool field_holds_numbers(json *value);

#define FIELD_IS_UNCLEAR "seems to bear on the loss, but ringspan does not know how"

/* The lengths that a list would have if it described a record's tokens. */
typedef struct record_shape {
    const char *file;
    int64_t line, tokens, prompt; /* `prompt` is 0 unless it is a rollout */
} record_shape;

/* An unknown field that seems to describe the tokens is refused. A list can have their length by chance, so
 * that takes at least half of the records. The first function notes one record, and fails early if the case
 * is clear; the second is called after the last record. */
rsp_status fields_note_unknown(record_fields *all, record_shape shape);
rsp_status fields_check_unknown(const record_fields *all);

#endif
