/* What a record's fields mean, by the table in python/ringspan/fields.txt and the user's --field. A field
 * that neither names is metadata, unless its shape shows that it describes the tokens. */
#ifndef APP_IO_FIELDS_H
#define APP_IO_FIELDS_H

#include "io/catalog.h"
#include "io/json.h"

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

/* What is known of a name, over all records so far. */
typedef struct field_history {
    field_meaning meaning;
    int64_t fits, misfits; /* how often it was a list that could describe the tokens, or could not */
    char *objection;       /* to the first that could */
} field_history;

/* Starts zeroed, but for the user's renamings, which are "NAME=MEANING" or "NAME=ignore". */
typedef struct record_fields {
    const char *const *renamings;
    int64_t renaming_count;
    bool has_first_conventions; /* knows only the names that conventions 1 do */
    catalog names;              /* numbers the next */
    RSP_LIST(field_history) histories;
    RSP_LIST(field) own; /* of the record being read, without those that are null or ignored */
} record_fields;

rsp_status fields_check_renamings(const record_fields *all);
void fields_free(record_fields *all);

/* Fills `own`, which points into `record`. */
rsp_status fields_take(record_fields *all, json *record);

/* The record's first field of that meaning. */
field fields_find(const record_fields *all, field_meaning meaning);

/* The same, and fails if another says something else. */
rsp_status fields_find_one(const record_fields *all, field_meaning meaning, field *found);

/* Says what is wrong with a field, and how to pass over it. */
rsp_status field_refuse(field f, const char *cause);

/* Whether a value is a number or a truth value, which counts as 0 or 1. */
bool field_as_number(json *value, double *number);

/* Whether it is a list of those, or of such lists. */
bool field_holds_numbers(json *value);

#define FIELD_IS_UNCLEAR "seems to bear on the loss, but ringspan does not know how"

/* The lengths that a list would have if it described a record's tokens. */
typedef struct record_shape {
    const char *file;
    int64_t line, tokens, prompt; /* `prompt` is 0 unless it is a rollout */
} record_shape;

/* A list can have the tokens' length by chance, so a field is refused if it has in at least half of the
 * records. The first call notes a record, and fails early if the case is clear; the second ends the reading.
 */
rsp_status fields_note_unknown(record_fields *all, record_shape shape);
rsp_status fields_check_unknown(const record_fields *all);

#endif
