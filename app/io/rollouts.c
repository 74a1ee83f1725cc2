/* Rollouts: a prompt and a response as ids, with what a policy loss needs to know of them. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "io/reader.h"

const char *const POLICY_FIELDS[POLICIES] = {"old_logprobs", "ref_logprobs"};

static int64_t first_of_response(const reader *in) { return in->open.start + in->open.prompt; }

static rsp_status check_length(const reader *in, json_object *values, const char *field) {
    int64_t tokens = in->data->ids.count - first_of_response(in);
    if (json_length(values) < 0)
        return RSP_FAIL(RSP_INVALID, "%s is %.40s; it must be a list", field, json_show(values));
    if (json_length(values) == tokens) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s has %" PRId64 " values for %" PRId64 " response_ids; give one for each",
                    field, json_length(values), tokens);
}

static rsp_status read_labels(reader *in, json_object *mask, int64_t *targets) {
    dataset *data = in->data;
    if (mask) RSP_TRY(check_length(in, mask, "loss_mask"));
    for (int64_t i = -in->open.prompt; data->labels.count < data->ids.count; i++) {
        int64_t kept = i >= 0;
        json_object *flag = i >= 0 ? json_at(mask, i) : NULL;
        if (json_object_is_type(flag, json_type_boolean))
            kept = json_object_get_boolean(flag);
        else if (i >= 0 && mask && (!json_as_integer(flag, &kept) || kept < 0 || kept > 1))
            return RSP_FAIL(RSP_INVALID, "loss_mask[%" PRId64 "] is %.40s; it must be 0 or 1", i,
                            json_show(flag));
        int32_t label = kept ? data->ids.items[data->labels.count] : NO_LABEL;
        RSP_TRY(RSP_PUSH(data->labels, label));
        *targets += kept;
    }
    return RSP_OK;
}

static bool is_finite_float(json_object *value, double *number) {
    return json_as_real(value, number) && fabs(*number) <= FLT_MAX;
}

/* Engines leave anything on masked tokens, so nothing is read there. */
static rsp_status read_logprobs(reader *in, json_object *values, policy which) {
    dataset *data = in->data;
    RSP_TRY(check_length(in, values, POLICY_FIELDS[which]));
    while (data->logprobs[which].count < data->ids.count) {
        int64_t at = data->logprobs[which].count, i = at - first_of_response(in);
        double value = 0;
        if (i >= 0 && data->labels.items[at] != NO_LABEL && !is_finite_float(json_at(values, i), &value))
            return RSP_FAIL(RSP_INVALID,
                            "%s[%" PRId64 "] is %.40s; on an unmasked token it must be a finite number",
                            POLICY_FIELDS[which], i, json_show(json_at(values, i)));
        RSP_TRY(RSP_PUSH(data->logprobs[which], (float)value));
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
    if (!in->groups) in->groups = json_object_new_object();
    if (json_as_integer(json_get(in->groups, name), number)) return RSP_OK;
    *number = in->groups ? json_object_object_length(in->groups) : 0;
    return json_set(in->groups, name, json_object_new_int64(*number));
}

static rsp_status read_advantage(reader *in, json_object *record, bool has_targets) {
    json_object *given = json_get(record, "advantage"), *value = json_get(record, "reward"),
                *group = json_get(record, "group");
    double advantage = 0;
    if (given && has_targets && !is_finite_float(given, &advantage))
        return RSP_FAIL(RSP_INVALID, "advantage is %.40s; it must be one finite number", json_show(given));
    if (given) in->open.advantage = (float)advantage;
    if (!value || !group) return RSP_OK;
    reward earned = {.document = in->data->documents.count};
    if (!is_finite_float(value, &earned.value))
        return RSP_FAIL(RSP_INVALID, "reward is %.40s; it must be one finite number", json_show(value));
    RSP_TRY(number_group(in, group, &earned.group));
    return RSP_PUSH(in->rewards, earned);
}

static rsp_status keep_record(dataset *data, json_object *record) {
    const char *text;
    RSP_TRY(json_print(record, JSON_C_TO_STRING_PLAIN, &text));
    RSP_TRY(RSP_PUSH(data->records, NULL));
    return string_copy(&data->records.items[data->records.count - 1], text);
}

rsp_status read_rollout(reader *in, json_object *record) {
    dataset *data = in->data;
    int64_t targets = 0;
    if (json_get(record, "labels") && !json_get(record, "input_ids"))
        return RSP_FAIL(RSP_INVALID, "labels go with input_ids; a rollout has loss_mask in their place");
    RSP_TRY(read_ids(in, record, "prompt_ids", &data->ids));
    in->open.prompt = data->ids.count - in->open.start, in->open.has_labels = true;
    if (in->open.prompt == 0)
        return RSP_FAIL(RSP_INVALID, "prompt_ids is empty, so no token predicts the response's first");
    RSP_TRY(read_ids(in, record, "response_ids", &data->ids));
    RSP_TRY(check_unpadded(record));
    RSP_TRY(read_labels(in, json_get(record, "loss_mask"), &targets));
    for (policy p = 0; p < POLICIES; p++)
        if (json_get(record, POLICY_FIELDS[p]) && !(in->how.replacing >> p & 1))
            RSP_TRY(read_logprobs(in, json_get(record, POLICY_FIELDS[p]), p));
    RSP_TRY(read_advantage(in, record, targets > 0));
    return in->how.replacing ? keep_record(data, record) : RSP_OK;
}

/* Welford's update leaves equal rewards exactly at their mean. */
static rsp_status find_advantages(reader *in) {
    struct {
        double count, mean, squares;
    } * groups;
    RSP_TRY(RSP_NEW(groups, in->rewards.count));
    for (int64_t i = 0; i < in->rewards.count; i++) {
        reward r = in->rewards.items[i];
        double step = r.value - groups[r.group].mean;
        groups[r.group].mean += step / ++groups[r.group].count;
        groups[r.group].squares += step * (r.value - groups[r.group].mean);
    }
    for (int64_t i = 0; i < in->rewards.count; i++) {
        reward r = in->rewards.items[i];
        double deviation = sqrt(groups[r.group].squares / fmax(groups[r.group].count - 1, 1));
        float *advantage = &in->data->documents.items[r.document].advantage;
        if (isnan(*advantage)) *advantage = (float)((r.value - groups[r.group].mean) / (deviation + 1e-6));
    }
    free(groups);
    return RSP_OK;
}

static int compare_prompts(const dataset *data, const document *a, const document *b) {
    if (a->prompt != b->prompt) return a->prompt < b->prompt ? -1 : 1;
    return memcmp(data->ids.items + a->start, data->ids.items + b->start,
                  (size_t)a->prompt * sizeof(int32_t));
}

static int by_prompt_then_place(const void *left, const void *right, void *data) {
    const document *a = *(document *const *)left, *b = *(document *const *)right;
    int order = compare_prompts(data, a, b);
    return order ? order : (a > b) - (a < b);
}

static rsp_status find_shared_prompts(dataset *data) {
    document **sorted = rsp_allocate(data->documents.count, sizeof(document *));
    if (!sorted) return RSP_NO_MEMORY;
    int64_t count = 0;
    for (int64_t i = 0; i < data->documents.count; i++)
        if (data->documents.items[i].prompt > 0) sorted[count++] = &data->documents.items[i];
    qsort_r(sorted, (size_t)count, sizeof(document *), by_prompt_then_place, data);
    for (int64_t i = 1; i < count; i++)
        if (compare_prompts(data, sorted[i - 1], sorted[i]) == 0) sorted[i]->eldest = sorted[i - 1]->eldest;
    free(sorted);
    return RSP_OK;
}

rsp_status relate_rollouts(reader *in) {
    RSP_TRY(find_advantages(in));
    return find_shared_prompts(in->data);
}
