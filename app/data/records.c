/* Reads JSON records, and decides from its fields whether each is text, ids or a rollout. A field that would
 * affect training is either applied or refused. */
#include <ctype.h>

#include "data/reader.h"
#include "os/message.h"

/* Fields that cannot be honoured */

static bool is_filled(json *value) {
    return json_length(value) > 0 || json_as_text(value).length > 0 || json_is_object(value);
}

static bool could_be_a_mark(json *value) {
    double number = 1;
    byte_span text = json_as_text(value);
    if (text.length > 0) return (int64_t)strspn(text.bytes, "[]01, ") == text.length;
    json_as_real(value, &number);
    return json_type_of(value) == JSON_BOOLEAN || number == 0 || field_holds_numbers(value);
}

static bool is_all_zeros(json *list) {
    for (int64_t i = 0; i < json_length(list); i++)
        if (json_is_true(json_at(list, i))) return false;
    return true;
}

/* Returns why a field cannot appear in any record of tokens or text, or NULL if it can. */
static const char *reason_to_refuse(const field *f, bool is_text) {
    switch (f->meaning) {
    case FIELD_UNCLEAR: return could_be_a_mark(f->value) ? FIELD_IS_UNCLEAR : NULL;
    case FIELD_PREFERENCE:
        return is_filled(f->value) ? "is a part of a preference pair, which the program does not train on"
                                   : NULL;
    case FIELD_MEDIA:
        return is_filled(f->value) && !is_text ? "is no text, and the program trains on text" : NULL;
    case FIELD_RECIPE: return "is another trainer's way to say what to train; give a mask";
    case FIELD_INPUTS_EMBEDS: return "cannot take the place of ids in the program";
    case FIELD_TOKEN_TYPE_IDS:
        return is_all_zeros(f->value) ? NULL : "has several types, and the program has one";
    default: return NULL;
    }
}

static rsp_status check_usable(const reader *in, bool is_text) {
    EACH_FIELD (f, in->fields)
        if (reason_to_refuse(f, is_text)) return field_refuse(*f, reason_to_refuse(f, is_text));
    return RSP_OK;
}

/* Text */

static bool contains(byte_span text, byte_span part) {
    while (part.length > 0 && isspace((unsigned char)part.bytes[0])) part.bytes++, part.length--;
    while (part.length > 0 && isspace((unsigned char)part.bytes[part.length - 1])) part.length--;
    return part.length == 0 || memmem(text.bytes, (size_t)text.length, part.bytes, (size_t)part.length);
}

static byte_span last_content(json *messages) {
    json *last = json_length(messages) > 0 ? json_at(messages, json_length(messages) - 1) : NULL;
    return json_as_text(json_get(last, json_get(last, "content") ? "content" : "value"));
}

#define LOST "is not a part of the text, and would be lost"

static const char *reason_to_refuse_beside_text(const field *f, byte_span text) {
    switch (f->meaning) {
    case FIELD_LABELS:
    case FIELD_SHIFT_LABELS:
    case FIELD_LOSS_MASK:
        return field_holds_numbers(f->value) ? "must go with input_ids, not with text" : NULL;
    case FIELD_MESSAGES: return contains(text, last_content(f->value)) ? NULL : LOST;
    case FIELD_COMPLETION:
    case FIELD_RESPONSE:
    case FIELD_ANSWER: return contains(text, json_as_text(f->value)) ? NULL : LOST;
    default: return NULL;
    }
}

static rsp_status read_text_record(reader *in, int64_t *tokens) {
    field text;
    RSP_TRY(fields_find_one(&in->fields, FIELD_TEXT, &text));
    byte_span bytes = json_as_text(text.value);
    if (!bytes.bytes)
        return RSP_FAIL(RSP_INVALID, "%.80s is %.40s; it must be a string", text.name, json_show(text.value));
    EACH_FIELD (f, in->fields)
        if (in->how.conventions != 1 && reason_to_refuse_beside_text(f, bytes))
            return field_refuse(*f, reason_to_refuse_beside_text(f, bytes));
    RSP_TRY(read_text(in, bytes));
    *tokens = in->open.length;
    return check_unpacked(in, *tokens);
}

/* Records */

static bool has(const reader *in, field_meaning meaning) { return fields_find(&in->fields, meaning).value; }

/* A record may also have the fields of a plain document. It is then a rollout if those are preferred, or if
 * it has a mask that covers just its response. */
static bool is_rollout(const reader *in) {
    json *response = fields_find(&in->fields, FIELD_RESPONSE_IDS).value;
    const field *mask = in->how.conventions == 1 ? NULL : find_token_mask(in);
    if (!has(in, FIELD_INPUT_IDS) && !has(in, FIELD_TEXT)) return response || has(in, FIELD_PROMPT_IDS);
    return response &&
           (in->how.rollouts_first || (mask && json_length(mask->value) == json_length(response)));
}

/* Notes the template that ringspan.prepare was given, so that the trained model is saved with it. A value
 * that is only a template's name is ignored. */
static rsp_status note_chat_template(reader *in) {
    field given = fields_find(&in->fields, FIELD_CHAT_TEMPLATE);
    const char *source = json_as_text(given.value).bytes;
    if (!source || !strstr(source, "{{")) return RSP_OK;
    if (!in->data->chat_template) return string_copy(&in->data->chat_template, source);
    if (strcmp(in->data->chat_template, source) == 0) return RSP_OK;
    return field_refuse(given, "is not that of the earlier records, and a model has one template");
}

static rsp_status read_plain_record(reader *in, int64_t *tokens) {
    bool wanted = true;
    if (in->how.conventions != 1) RSP_TRY(record_is_wanted(in, &wanted));
    field label = fields_find(&in->fields, FIELD_LABEL);
    if (!has(in, FIELD_INPUT_IDS) && !in->how.reads_unwanted && field_says_false(label.value))
        return field_refuse(label, "is false, which beside text may be a class or mark a bad record");
    if (!wanted && !in->how.reads_unwanted) return in->data->unwanted++, RSP_OK;
    return has(in, FIELD_INPUT_IDS) ? read_id_record(in, tokens) : read_text_record(in, tokens);
}

static rsp_status visit_record(void *context, json *record, int64_t line) {
    reader *in = context;
    RSP_TRY(fields_take(&in->fields, record));
    bool rollout = is_rollout(in);
    if (!rollout && !has(in, FIELD_INPUT_IDS) && !has(in, FIELD_TEXT))
        return RSP_FAIL(
            RSP_INVALID,
            "a record must be an object with \"text\" or \"input_ids\", or with \"prompt_ids\" and "
            "\"response_ids\", but this is %.80s; %s",
            json_show(record),
            has(in, FIELD_MESSAGES) || has(in, FIELD_COMPLETION)
                ? "python -m ringspan.prepare turns chats into ids"
                : "--field NAME=text takes the text from another field");
    RSP_TRY(check_usable(in, !rollout && !has(in, FIELD_INPUT_IDS)));
    RSP_TRY(note_chat_template(in));
    start_document(in, line);
    record_shape shape = {in->file, line, .tokens = -1};
    RSP_TRY(rollout ? read_rollout(in, &shape.tokens) : read_plain_record(in, &shape.tokens));
    shape.prompt = in->open.prompt;
    if (shape.tokens >= 0) RSP_TRY(fields_note_unknown(&in->fields, shape));
    if (rollout && in->how.replacing) RSP_TRY(keep_rollout(in, record));
    return end_document(in);
}

rsp_status read_records(reader *in, text_stream *stream, byte_span start) {
    return json_read_records(in->file, stream, start, visit_record, in);
}

rsp_status read_records_file(reader *in) {
    text_stream *stream;
    rsp_status status = text_open(in->file, &stream);
    return text_close(stream, status == RSP_OK ? read_records(in, stream, (byte_span){"", 0}) : status);
}

static const char *skip_space(const char *text) { return text + strspn(text, " \t\n"); }

static bool opens_object(const char *text) { return text[0] == '{' && skip_space(text + 1)[0] == '"'; }

rsp_status starts_with_record(reader *in, byte_span text, bool *does) {
    byte_list line = {0};
    json *first = NULL;
    const char *start = skip_space(text.bytes), *end = strchr(start, '\n');
    *does = start[0] == '[' && opens_object(skip_space(start + 1));
    if (!opens_object(start)) return RSP_OK;
    rsp_status status = bytes_append(&line, text.bytes, end ? end - text.bytes : text.length);
    if (status == RSP_OK) status = json_parse(in->file, span_of(&line), &first);
    if (status == RSP_OK) status = fields_take(&in->fields, first);
    bool parses = status == RSP_OK;
    bool is_known =
        parses && (has(in, FIELD_TEXT) || has(in, FIELD_INPUT_IDS) || has(in, FIELD_RESPONSE_IDS) ||
                   has(in, FIELD_MESSAGES) || has(in, FIELD_COMPLETION));
    json_free(first);
    free(line.items);
    *does = is_known || (end ? parses && opens_object(skip_space(end)) : text.length >= LONG_FIRST_LINE);
    return only_lack_of_memory(status);
}
