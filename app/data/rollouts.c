/* Reads rollouts: a prompt and a response as ids, with the masks, log-probs and rewards of a policy loss. */
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "data/reader.h"

/* Rewards become advantages within their group. */

/* 7 and 7.0 are one group, and "7" is another. An integer that a double would round goes by its digits. */
static rsp_status number_group(reader *in, field group, int64_t prompt, int64_t *number) {
    double real = INFINITY;
    if (!json_as_text(group.value).bytes && !json_as_real(group.value, &real))
        return RSP_FAIL(RSP_INVALID, "%.80s is %.40s; it must be a string or a number", group.name,
                        json_show(group.value));
    bool is_exact = fabs(real) < 0x1p53;
    if (!is_exact) RSP_TRY(json_print(group.value, false, &in->group_name));
    byte_span name = is_exact ? span_of_string(FORMAT(32, "%.17g", real)) : span_of(&in->group_name);
    RSP_TRY(interner_number(&in->group_names, name, number));
    /* No group name can collide with this pair, which is 16 bytes that end in a NUL. */
    const int64_t pair[] = {*number, prompt};
    if (in->how.grouping == GROUP_BY_PROMPT)
        RSP_TRY(interner_number(&in->group_names, (byte_span){(const char *)pair, sizeof pair}, number));
    while (in->groups.count <= *number)
        RSP_TRY(RSP_PUSH(in->groups,
                         (reward_group){.file = in->file, .first_prompt = prompt, .sampled_prompt = -1}));
    return RSP_OK;
}

/* The steps of an agent's episodes have different prompts in one group. But if a group's name comes back with
 * another prompt in another file, or several responses were sampled for each of two prompts, the name has
 * more likely been used twice by mistake. */
static bool is_reused(reader *in, int64_t number, int64_t prompt) {
    reward_group *group = &in->groups.items[number];
    shared_prompt *uses = &in->shared_prompts.items[prompt];
    bool is_repeat = uses->last_group == number;
    uses->last_group = number;
    if (is_repeat && group->sampled_prompt < 0) group->sampled_prompt = prompt;
    if (is_repeat) return group->sampled_prompt != prompt;
    return group->file != in->file && prompt != group->first_prompt;
}

/* Welford's update leaves equal rewards exactly at their mean. */
static void add_to_group(reward_group *group, double value) {
    double step = value - group->mean;
    group->mean += step / ++group->count;
    group->squares += step * (value - group->mean);
}

static rsp_status add_reward(reader *in, double value, field group, int64_t prompt) {
    reward given_reward = {.document = corpus_documents(in->data), .value = value};
    bool needs_advantage = isnan(in->open.advantage);
    RSP_TRY(number_group(in, group, prompt, &given_reward.group));
    if (is_reused(in, given_reward.group, prompt) && needs_advantage &&
        in->how.grouping == GROUP_UNLESS_REUSED)
        return RSP_FAIL(
            RSP_INVALID,
            "%.80s %.80s has rollouts of another prompt in %.200s; give --group-by prompt to keep "
            "their rewards apart, or --group-by name to compare them all",
            group.name, json_show(group.value), in->groups.items[given_reward.group].file);
    add_to_group(&in->groups.items[given_reward.group], value);
    /* The fingerprint takes the reward and the group, since the advantage's last bit may differ between
     * machines. */
    fingerprint_integer(in, given_reward.group), fingerprint_real(in, value);
    return needs_advantage ? RSP_PUSH(in->rewards, given_reward) : RSP_OK;
}

rsp_status find_advantages(reader *in) {
    for (int64_t i = 0; i < in->rewards.count; i++) {
        reward given_reward = in->rewards.items[i];
        reward_group group = in->groups.items[given_reward.group];
        double deviation = sqrt(group.squares / fmax(group.count - 1, 1));
        float advantage = (float)((given_reward.value - group.mean) / (deviation + 1e-6));
        RSP_TRY(amend_document(in, given_reward.document, offsetof(document, advantage), &advantage,
                               sizeof advantage));
    }
    return RSP_OK;
}

/* One rollout */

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
    EACH_FIELD (f, in->fields)
        if ((f->meaning == FIELD_LABELS || f->meaning == FIELD_SHIFT_LABELS) && in->how.conventions != 1)
            RSP_TRY(apply_labels(in, *f));
    for (int64_t i = 0; i < in->labels.count; i++) *targets += in->labels.items[i] != NO_LABEL;
    return RSP_OK;
}

static bool is_finite_float(json *value, double *number) {
    return json_as_real(value, number) && fabs(*number) <= FLT_MAX;
}

/* Inference engines write arbitrary values for masked tokens, so those are not read. */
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
    field given, given_reward, group;
    double advantage = 0, value;
    RSP_TRY(fields_find_one(&in->fields, FIELD_ADVANTAGE, &given));
    RSP_TRY(fields_find_one(&in->fields, FIELD_REWARD, &given_reward));
    RSP_TRY(fields_find_one(&in->fields, FIELD_GROUP, &group));
    if (given.value && has_targets) RSP_TRY(read_number(given, &advantage));
    if (given.value) in->open.advantage = (float)advantage;
    if (!given_reward.value || !group.value) return RSP_OK;
    RSP_TRY(read_number(given_reward, &value));
    return add_reward(in, value, group, prompt);
}

/* Links the open rollout to the earlier ones with its prompt, and gives that prompt's number. */
static rsp_status link_to_prompt(reader *in, int64_t *number) {
    int64_t index = corpus_documents(in->data);
    byte_span prompt = {(const char *)in->ids.items, in->open.prompt * (int64_t)sizeof(int32_t)};
    RSP_TRY(interner_number(&in->prompts, prompt, number));
    if (*number == in->shared_prompts.count)
        return RSP_PUSH(in->shared_prompts, (shared_prompt){index, index, -1});
    shared_prompt *uses = &in->shared_prompts.items[*number];
    RSP_TRY(amend_document(in, uses->last_with_prompt, offsetof(document, next_with_prompt), &index,
                           sizeof index));
    in->open.first_with_prompt = uses->first_with_prompt, uses->last_with_prompt = index;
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
    RSP_TRY(link_to_prompt(in, &prompt));
    return read_advantage(in, targets > 0, prompt);
}

rsp_status keep_rollout(reader *in, json *record) {
    for (policy p = 0; p < POLICIES; p++) {
        if (!(in->how.replacing >> p & 1)) continue;
        EACH_FIELD (f, in->fields)
            if (f->meaning == POLICY_MEANINGS[p]) json_remove(record, f->name);
        json_remove(record, POLICY_FIELDS[p]);
    }
    return json_print(record, false, &in->record);
}
