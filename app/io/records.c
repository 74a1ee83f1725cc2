/* A record's fields say where its ids come from. */
#include "io/message.h"
#include "io/reader.h"

rsp_status read_ids(reader *in, json_object *record, const char *field, token_list *list) {
    json_object *values = json_get(record, field);
    bool labels = list == &in->labels;
    if (json_length(values) < 0)
        return RSP_FAIL(RSP_INVALID, "%s is %.40s; it must be a list of integers", field, json_show(values));
    for (int64_t i = 0; i < json_length(values); i++) {
        int64_t id;
        if (!json_as_integer(json_at(values, i), &id))
            return RSP_FAIL(RSP_INVALID, "%s[%" PRId64 "] is %.40s; it must be an integer", field, i,
                            json_show(json_at(values, i)));
        if (!labels || id != NO_LABEL)
            RSP_TRY(check_id(in->how.vocabulary, labels ? "label" : "token id", id,
                             labels && id < 0 ? "a token without a target has the label -100"
                                              : OTHER_MODEL_QUESTION));
        RSP_TRY(RSP_PUSH(*list, (int32_t)id));
    }
    return RSP_OK;
}

rsp_status check_unpadded(json_object *record) {
    json_object *mask = json_get(record, "attention_mask");
    for (int64_t i = 0; i < json_length(mask); i++)
        if (!json_object_get_boolean(json_at(mask, i)))
            return RSP_FAIL(RSP_INVALID,
                            "attention_mask[%" PRId64 "] marks padding; tokenize without padding", i);
    return RSP_OK;
}

static rsp_status read_ids_record(reader *in, json_object *record) {
    RSP_TRY(read_ids(in, record, "input_ids", &in->ids));
    RSP_TRY(check_unpadded(record));
    if (!json_get(record, "labels")) return RSP_OK;
    in->open.has_labels = true;
    RSP_TRY(read_ids(in, record, "labels", &in->labels));
    int64_t ids = json_length(json_get(record, "input_ids")),
            labels = json_length(json_get(record, "labels"));
    if (ids == labels) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%" PRId64 " labels for %" PRId64 " input_ids; give one for each, unshifted",
                    labels, ids);
}

static rsp_status read_text_record(reader *in, json_object *record) {
    json_object *text = json_get(record, "text");
    if (!json_as_text(text).bytes)
        return RSP_FAIL(RSP_INVALID, "text is %.40s; it must be a string", json_show(text));
    if (json_get(record, "labels"))
        return RSP_FAIL(RSP_INVALID, "labels go with input_ids, not with text; add those or drop the labels");
    return read_text(in, json_as_text(text));
}

/* The first row whose field a record has decides. */
static const struct {
    const char *field;
    rsp_status (*read)(reader *in, json_object *record);
} RECORD_KINDS[] = {
    {"input_ids", read_ids_record},
    {"text", read_text_record},
    {"response_ids", read_rollout},
    {"prompt_ids", read_rollout},
};

static rsp_status read_record(reader *in, json_object *record) {
    if (in->how.rollouts_first && json_get(record, "response_ids")) return read_rollout(in, record);
    for (int64_t i = 0; i < RSP_COUNT(RECORD_KINDS); i++) {
        if (!json_get(record, RECORD_KINDS[i].field)) continue;
        if (RECORD_KINDS[i].read != read_rollout && json_get(record, "loss_mask") && !in->warned_of_mask) {
            message_print("warning: %s:%" PRId64 ": loss_mask is not applied to %s; use labels, or a rollout",
                          in->file, in->open.line, RECORD_KINDS[i].field);
            in->warned_of_mask = true;
        }
        return RECORD_KINDS[i].read(in, record);
    }
    return RSP_FAIL(RSP_INVALID,
                    "a record must be an object with \"text\" or \"input_ids\", or with \"prompt_ids\" and "
                    "\"response_ids\", but this is %.80s",
                    json_show(record));
}

static rsp_status visit_record(void *context, json_object *record, int64_t line) {
    start_document(context, line);
    RSP_TRY(read_record(context, record));
    return end_document(context);
}

rsp_status read_records_file(reader *in) { return json_read_records(in->file, visit_record, in); }
