/* Rollouts: a prompt and a response as ids, with what a policy loss needs to know of them. */
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "io/reader.h"

const char *const POLICY_FIELDS[POLICIES] = {"old_logprobs", "ref_logprobs"};

static rsp_status check_length(const reader *in, json_object *values, const char *field) {
    int64_t tokens = in->ids.count - in->open.prompt;
    if (json_length(values) < 0)
        return RSP_FAIL(RSP_INVALID, "%s is %.40s; it must be a list", field, json_show(values));
    if (json_length(values) == tokens) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s has %" PRId64 " values for %" PRId64 " response_ids; give one for each",
                    field, json_length(values), tokens);
}

static rsp_status read_labels(reader *in, json_object *mask, int64_t *targets) {
    if (mask) RSP_TRY(check_length(in, mask, "loss_mask"));
    for (int64_t i = -in->open.prompt; in->labels.count < in->ids.count; i++) {
        int64_t kept = i >= 0;
        json_object *flag = i >= 0 ? json_at(mask, i) : NULL;
        if (json_object_is_type(flag, json_type_boolean))
            kept = json_object_get_boolean(flag);
        else if (i >= 0 && mask && (!json_as_integer(flag, &kept) || kept < 0 || kept > 1))
            return RSP_FAIL(RSP_INVALID, "loss_mask[%" PRId64 "] is %.40s; it must be 0 or 1", i,
                            json_show(flag));
        int32_t label = kept ? in->ids.items[in->labels.count] : NO_LABEL;
        RSP_TRY(RSP_PUSH(in->labels, label));
        *targets += kept;
    }
    return RSP_OK;
}

static bool is_finite_float(json_object *value, double *number) {
    return json_as_real(value, number) && fabs(*number) <= FLT_MAX;
}

/* Engines leave anything on masked tokens, so nothing is read there. */
static rsp_status read_logprobs(reader *in, json_object *values, policy which) {
    RSP_TRY(check_length(in, values, POLICY_FIELDS[which]));
    while (in->logprobs[which].count < in->ids.count) {
        int64_t at = in->logprobs[which].count, i = at - in->open.prompt;
        double value = 0;
        if (i >= 0 && in->labels.items[at] != NO_LABEL && !is_finite_float(json_at(values, i), &value))
            return RSP_FAIL(RSP_INVALID,
                            "%s[%" PRId64 "] is %.40s; on an unmasked token it must be a finite number",
                            POLICY_FIELDS[which], i, json_show(json_at(values, i)));
        RSP_TRY(RSP_PUSH(in->logprobs[which], (float)value));
    }
    in->open.has_logprobs[which] = true;
    return RSP_OK;
}

/* 7 and 7.0 are one group, and "7" is another. An integer that a double would round goes by its digits. */
static rsp_status number_group(reader *in, json_object *group, int64_t *number) {
    char digits[32];
    const char *name = json_show(group);
    double real = INFINITY;
    if (!json_as_text(group).bytes && !json_as_real(group, &real))
        return RSP_FAIL(RSP_INVALID, "group is %.40s; it must be a string or a number", name);
    if (fabs(real) < 0x1p53 && snprintf(digits, sizeof digits, "%.17g", real) > 0) name = digits;
    RSP_TRY(catalog_number(&in->group_names, (byte_span){name, (int64_t)strlen(name)}, number));
    return *number < in->groups.count ? RSP_OK : RSP_PUSH(in->groups, (reward_group){0});
}

/* Welford's update leaves equal rewards exactly at their mean. */
static void add_to_group(reward_group *group, double value) {
    double step = value - group->mean;
    group->mean += step / ++group->count;
    group->squares += step * (value - group->mean);
}

static rsp_status read_advantage(reader *in, json_object *record, bool has_targets) {
    json_object *given = json_get(record, "advantage"), *value = json_get(record, "reward"),
                *group = json_get(record, "group");
    double advantage = 0;
    if (given && has_targets && !is_finite_float(given, &advantage))
        return RSP_FAIL(RSP_INVALID, "advantage is %.40s; it must be one finite number", json_show(given));
    if (given) in->open.advantage = (float)advantage;
    if (!value || !group) return RSP_OK;
    reward earned = {.document = corpus_documents(in->data)};
    if (!is_finite_float(value, &earned.value))
        return RSP_FAIL(RSP_INVALID, "reward is %.40s; it must be one finite number", json_show(value));
    RSP_TRY(number_group(in, group, &earned.group));
    add_to_group(&in->groups.items[earned.group], earned.value);
    /* In place of the advantage that follows from them, whose last bit may differ between machines. */
    fingerprint_integer(in, earned.group), fingerprint_real(in, earned.value);
    return given ? RSP_OK : RSP_PUSH(in->rewards, earned);
}

/* Links the open rollout to the earlier ones with its prompt. */
static rsp_status join_family(reader *in) {
    int64_t number, index = corpus_documents(in->data);
    byte_span prompt = {(const char *)in->ids.items, in->open.prompt * (int64_t)sizeof(int32_t)};
    RSP_TRY(catalog_number(&in->prompts, prompt, &number));
    if (number == in->families.count) return RSP_PUSH(in->families, (family){index, index});
    family *kin = &in->families.items[number];
    RSP_TRY(amend_document(in, kin->youngest, offsetof(document, next_sibling), &index, sizeof index));
    in->open.eldest = kin->eldest, kin->youngest = index;
    return RSP_OK;
}

rsp_status read_rollout(reader *in, json_object *record) {
    int64_t targets = 0;
    if (json_get(record, "labels") && !json_get(record, "input_ids"))
        return RSP_FAIL(RSP_INVALID, "labels go with input_ids; a rollout has loss_mask in their place");
    RSP_TRY(read_ids(in, record, "prompt_ids", &in->ids));
    in->open.prompt = in->ids.count, in->open.has_labels = true;
    if (in->open.prompt == 0)
        return RSP_FAIL(RSP_INVALID, "prompt_ids is empty, so no token predicts the response's first");
    RSP_TRY(read_ids(in, record, "response_ids", &in->ids));
    RSP_TRY(check_unpadded(record));
    RSP_TRY(read_labels(in, json_get(record, "loss_mask"), &targets));
    for (policy p = 0; p < POLICIES; p++)
        if (json_get(record, POLICY_FIELDS[p]) && !(in->how.replacing >> p & 1))
            RSP_TRY(read_logprobs(in, json_get(record, POLICY_FIELDS[p]), p));
    RSP_TRY(read_advantage(in, record, targets > 0));
    RSP_TRY(join_family(in));
    return in->how.replacing ? json_print(record, JSON_C_TO_STRING_PLAIN, &in->record) : RSP_OK;
}

rsp_status find_advantages(reader *in) {
    for (int64_t i = 0; i < in->rewards.count; i++) {
        reward earned = in->rewards.items[i];
        reward_group group = in->groups.items[earned.group];
        double deviation = sqrt(group.squares / fmax(group.count - 1, 1));
        float advantage = (float)((earned.value - group.mean) / (deviation + 1e-6));
        RSP_TRY(
            amend_document(in, earned.document, offsetof(document, advantage), &advantage, sizeof advantage));
    }
    return RSP_OK;
}
