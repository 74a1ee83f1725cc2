/* Rollouts: a prompt and a response as ids, with what a policy loss needs to know of them. */
#include <float.h>
#include <math.h>
#include <stddef.h>

#include "io/reader.h"

const char *const POLICY_FIELDS[POLICIES] = {"old_logprobs", "ref_logprobs"};
static const field_meaning POLICY_MEANINGS[POLICIES] = {FIELD_OLD_LOGPROBS, FIELD_REF_LOGPROBS};

/* Labels that go with the record's input_ids can only mask tokens of its response. */
static rsp_status apply_labels(reader *in, field labels) {
    if (!fields_find(&in->fields, FIELD_INPUT_IDS).value || labels.meaning == FIELD_SHIFT_LABELS)
        return RSP_FAIL(RSP_INVALID, "%.80s go with input_ids; a rollout has loss_mask in their place",
                        labels.name);
    RSP_TRY(check_list(labels, in->ids.count, "prompt_ids and response_ids"));
    for (int64_t i = in->open.prompt, label; i < in->ids.count; i++) {
        if (!json_as_integer(json_at(labels.value, i), &label) ||
            (label != NO_LABEL && label != in->ids.items[i]))
            return field_refuse(labels, "must be the response's ids or -100");
        if (label == NO_LABEL) in->labels.items[i] = NO_LABEL;
    }
    return RSP_OK;
}

static rsp_status read_labels(reader *in, int64_t *targets) {
    bool wanted;
    RSP_TRY(record_is_wanted(in, &wanted));
    for (int64_t i = 0; i < in->ids.count; i++)
        RSP_TRY(RSP_PUSH(in->labels, wanted && i >= in->open.prompt ? in->ids.items[i] : NO_LABEL));
    RSP_TRY(apply_token_masks(in, in->open.prompt, "response_ids"));
    for (const field *f = in->fields.own.items; f < in->fields.own.items + in->fields.own.count; f++)
        if ((f->meaning == FIELD_LABELS || f->meaning == FIELD_SHIFT_LABELS) && in->how.conventions != 1)
            RSP_TRY(apply_labels(in, *f));
    for (int64_t i = 0; i < in->labels.count; i++) *targets += in->labels.items[i] != NO_LABEL;
    return RSP_OK;
}

static bool is_finite_float(json *value, double *number) {
    return json_as_real(value, number) && fabs(*number) <= FLT_MAX;
}

/* Engines leave anything on masked tokens, so nothing is read there. */
static rsp_status read_logprobs(reader *in, policy which) {
    field list;
    RSP_TRY(fields_find_one(&in->fields, POLICY_MEANINGS[which], &list));
    if (!list.value) return RSP_OK;
    RSP_TRY(check_list(list, in->ids.count - in->open.prompt, "response_ids"));
    while (in->logprobs[which].count < in->ids.count) {
        int64_t at = in->logprobs[which].count, i = at - in->open.prompt;
        double value = 0;
        if (i >= 0 && in->labels.items[at] != NO_LABEL && !is_finite_float(json_at(list.value, i), &value))
            return RSP_FAIL(RSP_INVALID,
                            "%.80s[%" PRId64 "] is %.40s; on an unmasked token it must be a finite number",
                            list.name, i, json_show(json_at(list.value, i)));
        RSP_TRY(RSP_PUSH(in->logprobs[which], (float)value));
    }
    in->open.has_logprobs[which] = true;
    return RSP_OK;
}

static rsp_status read_number(field given, double *number) {
    if (is_finite_float(given.value, number)) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%.80s is %.40s; it must be one finite number", given.name,
                    json_show(given.value));
}

static rsp_status read_advantage(reader *in, bool has_targets, int64_t prompt) {
    field given, earned, group;
    double advantage = 0, value;
    RSP_TRY(fields_find_one(&in->fields, FIELD_ADVANTAGE, &given));
    RSP_TRY(fields_find_one(&in->fields, FIELD_REWARD, &earned));
    RSP_TRY(fields_find_one(&in->fields, FIELD_GROUP, &group));
    if (given.value && has_targets) RSP_TRY(read_number(given, &advantage));
    if (given.value) in->open.advantage = (float)advantage;
    if (!earned.value || !group.value) return RSP_OK;
    RSP_TRY(read_number(earned, &value));
    return add_reward(in, value, group, prompt);
}

/* Links the open rollout to the earlier ones with its prompt, and gives that prompt's number. */
static rsp_status join_family(reader *in, int64_t *number) {
    int64_t index = corpus_documents(in->data);
    byte_span prompt = {(const char *)in->ids.items, in->open.prompt * (int64_t)sizeof(int32_t)};
    RSP_TRY(catalog_number(&in->prompts, prompt, number));
    if (*number == in->families.count) return RSP_PUSH(in->families, (family){index, index, -1});
    family *kin = &in->families.items[*number];
    RSP_TRY(amend_document(in, kin->youngest, offsetof(document, next_sibling), &index, sizeof index));
    in->open.eldest = kin->eldest, kin->youngest = index;
    return RSP_OK;
}

static rsp_status append_ids(reader *in, field_meaning meaning) {
    field ids;
    RSP_TRY(fields_find_one(&in->fields, meaning, &ids));
    return read_ids(in, ids, &in->ids);
}

rsp_status read_rollout(reader *in, int64_t *tokens) {
    int64_t targets = 0, prompt;
    RSP_TRY(append_ids(in, FIELD_PROMPT_IDS));
    in->open.prompt = in->ids.count, in->open.has_labels = true;
    if (in->open.prompt == 0)
        return RSP_FAIL(RSP_INVALID, "prompt_ids is empty, so no token predicts the response's first");
    RSP_TRY(append_ids(in, FIELD_RESPONSE_IDS));
    *tokens = in->ids.count;
    RSP_TRY(check_unpacked(in, *tokens));
    RSP_TRY(read_labels(in, &targets));
    for (policy p = 0; p < POLICIES; p++)
        if (!(in->how.replacing >> p & 1)) RSP_TRY(read_logprobs(in, p));
    RSP_TRY(join_family(in, &prompt));
    return read_advantage(in, targets > 0, prompt);
}

rsp_status keep_rollout(reader *in, json *record) {
    for (policy p = 0; p < POLICIES; p++) {
        if (!(in->how.replacing >> p & 1)) continue;
        for (const field *f = in->fields.own.items; f < in->fields.own.items + in->fields.own.count; f++)
            if (f->meaning == POLICY_MEANINGS[p]) json_remove(record, f->name);
        json_remove(record, POLICY_FIELDS[p]);
    }
    return json_print(record, false, &in->record);
}
