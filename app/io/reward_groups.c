/* From rewards to advantages, group by group. */
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "io/reader.h"

/* 7 and 7.0 are one group, and "7" is another. An integer that a double would round goes by its digits. */
static rsp_status number_group(reader *in, field group, int64_t prompt, int64_t *number) {
    double real = INFINITY;
    if (!json_as_text(group.value).bytes && !json_as_real(group.value, &real))
        return RSP_FAIL(RSP_INVALID, "%.80s is %.40s; it must be a string or a number", group.name,
                        json_show(group.value));
    bool is_exact = fabs(real) < 0x1p53;
    if (!is_exact) RSP_TRY(json_print(group.value, false, &in->group_name));
    byte_span name = is_exact ? span_of_string(FORMAT(32, "%.17g", real)) : span_of(&in->group_name);
    RSP_TRY(catalog_number(&in->group_names, name, number));
    /* No name is 16 bytes that end in a NUL, as this pair is. */
    const int64_t pair[] = {*number, prompt};
    if (in->how.grouping == GROUP_BY_PROMPT)
        RSP_TRY(catalog_number(&in->group_names, (byte_span){(const char *)pair, sizeof pair}, number));
    while (in->groups.count <= *number)
        RSP_TRY(RSP_PUSH(in->groups,
                         (reward_group){.file = in->file, .first_prompt = prompt, .sampled_prompt = -1}));
    return RSP_OK;
}

/* The steps of an agent's episodes have different prompts in one group. But where a name comes back with
 * another prompt in another file, or several responses were sampled for each of two prompts, the name has
 * more likely been used twice. */
static bool is_reused(reader *in, int64_t number, int64_t prompt) {
    reward_group *group = &in->groups.items[number];
    family *kin = &in->families.items[prompt];
    bool is_repeat = kin->last_group == number;
    kin->last_group = number;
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

rsp_status add_reward(reader *in, double value, field group, int64_t prompt) {
    reward earned = {.document = corpus_documents(in->data), .value = value};
    bool needs_advantage = isnan(in->open.advantage);
    RSP_TRY(number_group(in, group, prompt, &earned.group));
    if (is_reused(in, earned.group, prompt) && needs_advantage && in->how.grouping == GROUP_UNLESS_REUSED)
        return RSP_FAIL(
            RSP_INVALID,
            "%.80s %.80s has rollouts of another prompt in %.200s; give --group-by prompt to keep "
            "their rewards apart, or --group-by name to compare them all",
            group.name, json_show(group.value), in->groups.items[earned.group].file);
    add_to_group(&in->groups.items[earned.group], value);
    /* In place of the advantage that follows from them, whose last bit may differ between machines. */
    fingerprint_integer(in, earned.group), fingerprint_real(in, value);
    return needs_advantage ? RSP_PUSH(in->rewards, earned) : RSP_OK;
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
