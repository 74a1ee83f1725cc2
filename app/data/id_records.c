/* Reads a record with input_ids: its targets, and the documents that are packed into it. */
#include "data/reader.h"

rsp_status read_ids(reader *in, field ids, int32_list *list) {
    bool labels = list == &in->labels;
    if (json_length(ids.value) < 0)
        return RSP_FAIL(RSP_INVALID, "%.80s is %.40s; it must be a list of integers", ids.name,
                        json_show(ids.value));
    for (int64_t i = 0; i < json_length(ids.value); i++) {
        int64_t id;
        if (!json_as_integer(json_at(ids.value, i), &id))
            return RSP_FAIL(RSP_INVALID, "%.80s[%" PRId64 "] is %.40s; it must be an integer", ids.name, i,
                            json_show(json_at(ids.value, i)));
        if (!labels || id != NO_LABEL)
            RSP_TRY(check_id(in->how.vocabulary, labels ? "label" : "token id", id,
                             labels && id < 0 ? "a token without a target has the label -100"
                                              : OTHER_MODEL_QUESTION));
        RSP_TRY(RSP_PUSH(*list, (int32_t)id));
    }
    return RSP_OK;
}

/* Targets */

/* Shifted labels end one past the ids, since the last token may have a target too. */
static rsp_status read_shifted_labels(reader *in, field shifted, const field *mask) {
    if (mask)
        return field_refuse(*mask, "stands beside shift_labels, so it is unclear whether it is shifted too");
    RSP_TRY(check_list(shifted, in->ids.count, "input_ids"));
    RSP_TRY(RSP_PUSH(in->labels, NO_LABEL));
    return read_ids(in, shifted, &in->labels);
}

static rsp_status read_labels(reader *in, field labels) {
    for (int64_t i = 0; !labels.value && i < in->ids.count; i++)
        RSP_TRY(RSP_PUSH(in->labels, in->ids.items[i]));
    if (labels.value) RSP_TRY(read_ids(in, labels, &in->labels));
    if (in->labels.count == in->ids.count) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%" PRId64 " labels for %" PRId64 " input_ids; give one for each, unshifted",
                    in->labels.count, in->ids.count);
}

/* Finds a field that tells where a prompt ends. A record with both a prompt and a response is read as a
 * rollout. */
static field find_prompt(const reader *in) {
    field length = fields_find(&in->fields, FIELD_PROMPT_LENGTH),
          prompt = fields_find(&in->fields, FIELD_PROMPT_IDS),
          response = fields_find(&in->fields, FIELD_RESPONSE_IDS);
    int64_t tokens = 0;
    json_as_integer(length.value, &tokens);
    if (length.value && tokens != in->ids.count) return length;
    if (in->how.conventions == 1 || (prompt.value && response.value)) return (field){0};
    return prompt.value ? prompt : response;
}

/* As in transformers, shift_labels come before labels. */
static rsp_status read_targets(reader *in) {
    field labels, shifted, prompt = find_prompt(in);
    const field *mask = in->how.conventions == 1 ? NULL : find_token_mask(in);
    RSP_TRY(fields_find_one(&in->fields, FIELD_LABELS, &labels));
    RSP_TRY(fields_find_one(&in->fields, FIELD_SHIFT_LABELS, &shifted));
    in->open.has_labels = labels.value || shifted.value || mask;
    if (!in->open.has_labels && prompt.value)
        return field_refuse(prompt, "would not keep the prompt out of the loss, as labels of -100 do");
    if (!in->open.has_labels) return RSP_OK;
    if (shifted.value) return read_shifted_labels(in, shifted, mask);
    RSP_TRY(read_labels(in, labels));
    return mask ? apply_token_masks(in, 0, "input_ids") : RSP_OK;
}

/* Documents */

/* A target after a document's last token becomes one more token, which predicts nothing itself. */
static rsp_status fill_document(reader *in, const int32_list *ids, const int32_list *labels, rsp_range part) {
    bool is_shifted = labels->count > ids->count;
    for (int64_t i = part.start; i < part.end; i++) {
        RSP_TRY(RSP_PUSH(in->ids, ids->items[i]));
        if (in->open.has_labels)
            RSP_TRY(RSP_PUSH(in->labels, is_shifted && i == part.start ? NO_LABEL : labels->items[i]));
    }
    if (!is_shifted || labels->items[part.end] == NO_LABEL) return RSP_OK;
    RSP_TRY(RSP_PUSH(in->ids, labels->items[part.end]));
    return RSP_PUSH(in->labels, labels->items[part.end]);
}

/* Splits a packed record into its documents. The last one stays open. */
static rsp_status unpack(reader *in, const int32_list *ids, const int32_list *labels) {
    const document whole = in->open;
    int64_t start = 0;
    for (int64_t i = 0; i < in->starts.count; start = in->starts.items[i++]) {
        RSP_TRY(fill_document(in, ids, labels, (rsp_range){start, in->starts.items[i]}));
        RSP_TRY(end_document(in));
        start_document(in, whole.line);
        in->open.has_labels = whole.has_labels;
    }
    return fill_document(in, ids, labels, (rsp_range){start, ids->count});
}

rsp_status read_id_record(reader *in, int64_t *tokens) {
    field given;
    RSP_TRY(fields_find_one(&in->fields, FIELD_INPUT_IDS, &given));
    RSP_TRY(read_ids(in, given, &in->ids));
    *tokens = in->ids.count;
    RSP_TRY(find_boundaries(in, in->ids.count, &(const char *){NULL}));
    RSP_TRY(read_targets(in));
    if (in->starts.count == 0 && in->labels.count <= in->ids.count) return RSP_OK;
    int32_list ids = in->ids, labels = in->labels;
    in->ids = in->labels = (int32_list){0};
    rsp_status status = unpack(in, &ids, &labels);
    free(ids.items), free(labels.items);
    return status;
}
