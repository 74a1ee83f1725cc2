/* Applies --rope-theta and --rope-scaling. They edit the config's JSON, so the saved model has them too. */
#include <math.h>

#include "base/integer.h"
#include "model/architectures.h"
#include "model/config_json.h"

#define TRAINED_LENGTH "original_max_position_embeddings"

static json *kind_of(json *rope) {
    return json_get(rope, "rope_type") ? json_get(rope, "rope_type") : json_get(rope, "type");
}

static rsp_status set_if_absent(json *object, const char *key, json *value) {
    if (!json_get(object, key)) return json_set(object, key, value);
    json_free(value);
    return RSP_OK;
}

static rsp_status parse_scaling(const char *text, json **rope) {
    if (text[0] == '{') return json_parse("--rope-scaling", span_of_string(text), rope);
    *rope = json_new(JSON_OBJECT);
    if (strcmp(text, "none") == 0) return json_set(*rope, "rope_type", json_new_string("default"));
    const char *colon = strchr(text, ':');
    char *end = NULL;
    double factor = colon ? strtod(colon + 1, &end) : 0;
    if (!colon || *end || !(factor >= 1 && factor <= 1e6))
        return RSP_FAIL(
            RSP_INVALID,
            "--rope-scaling takes none, a kind and a factor of at least 1 as in yarn:4, or a JSON "
            "object, not '%.80s'",
            text);
    RSP_TRY(json_set(*rope, "rope_type", json_new_text((byte_span){text, colon - text})));
    RSP_TRY(json_set(*rope, "factor", json_new_real(factor)));
    if (!json_is_text(kind_of(*rope), "llama3")) return RSP_OK;
    RSP_TRY(json_set(*rope, "low_freq_factor", json_new_real(1)));
    return json_set(*rope, "high_freq_factor", json_new_real(4));
}

/* The new scaling takes the old one's place, in the config's own spelling, and the rest stays. */
static rsp_status replace_scaling(json *root, json *rope) {
    static const char *const KEPT[] = {"rope_theta", "partial_rotary_factor"};
    json *old = rope_object(root);
    for (int64_t i = 0; i < RSP_COUNT(KEPT); i++)
        if (json_get(old, KEPT[i]))
            RSP_TRY(set_if_absent(rope, KEPT[i], json_retain(json_get(old, KEPT[i]))));
    bool is_new = json_get(root, "rope_parameters");
    json_remove(root, "rope_scaling");
    return json_set(root, is_new ? "rope_parameters" : "rope_scaling", json_retain(rope));
}

static rsp_status set_theta(json *root, const rope_spelling *spelling, double theta) {
    json *rope = rope_object(root);
    bool is_inside = json_get(rope, "rope_theta") || (rope && rope == json_get(root, "rope_parameters"));
    if (is_inside) RSP_TRY(json_set(rope, "rope_theta", json_new_real(theta)));
    if (!is_inside || json_get(root, spelling->theta))
        RSP_TRY(json_set(root, spelling->theta, json_new_real(theta)));
    return json_get(root, "rope_theta") ? json_set(root, "rope_theta", json_new_real(theta)) : RSP_OK;
}

/* Writes into the config what the scaling would derive from the model's length, before that length grows. */
static rsp_status pin_to_length(json *rope, int64_t trained, int64_t length) {
    if (!json_is_text(kind_of(rope), "yarn") && !json_is_text(kind_of(rope), "llama3")) return RSP_OK;
    RSP_TRY(set_if_absent(rope, TRAINED_LENGTH, json_new_integer(trained)));
    json_as_integer(json_get(rope, TRAINED_LENGTH), &trained);
    if (!json_is_text(kind_of(rope), "yarn")) return RSP_OK;
    return set_if_absent(rope, "factor", json_new_real((double)length / (double)rsp_max(trained, 1)));
}

/* Linear scaling does not store the original length, so it is the model's length divided by the factor. */
static int64_t unscaled_length(json *root, int64_t length, bool counts_from_scaled) {
    double factor = 1;
    if (json_is_text(kind_of(rope_object(root)), "linear") && !counts_from_scaled)
        json_as_real(json_get(rope_object(root), "factor"), &factor);
    int64_t unscaled = (int64_t)fmax(round((double)length / fmax(factor, 1)), 1);
    json_as_integer(json_get(rope_object(root), TRAINED_LENGTH), &unscaled);
    json_as_integer(json_get(root, TRAINED_LENGTH), &unscaled);
    return unscaled;
}

static rsp_status edit(rope_change change, int64_t positions, json *root, const model_config *config) {
    int64_t length = config->max_positions,
            trained = unscaled_length(root, length, change.counts_from_scaled);
    if (change.scaling) {
        json *rope = NULL;
        if (json_is_text(kind_of(rope_object(root)), "linear") && !change.counts_from_scaled)
            json_remove(root, TRAINED_LENGTH);
        rsp_status status = parse_scaling(change.scaling, &rope);
        if (status == RSP_OK) status = replace_scaling(root, rope);
        json_free(rope);
        RSP_TRY(status);
    }
    RSP_TRY(pin_to_length(rope_object(root), trained, length));
    if (change.theta > 0) RSP_TRY(set_theta(root, config->architecture->rope, change.theta));
    double factor = 1;
    json_as_real(json_get(rope_object(root), "factor"), &factor);
    json_as_integer(json_get(rope_object(root), TRAINED_LENGTH), &trained);
    if (change.scaling) length = (int64_t)fmax(fmin((double)trained * factor, 0x1p53), 1);
    length = rsp_max(length, positions);
    if (json_is_text(kind_of(rope_object(root)), "linear") && unscaled_length(root, length, false) != trained)
        RSP_TRY(json_set(root, TRAINED_LENGTH, json_new_integer(trained)));
    return json_set(root, "max_position_embeddings", json_new_integer(length));
}

rsp_status rope_lengthen(int64_t positions, json *root, const model_config *config) {
    return positions > config->max_positions ? edit((rope_change){0}, positions, root, config) : RSP_OK;
}

rsp_status rope_change_apply(rope_change change, int64_t positions, json *root, model_config *config) {
    if (change.theta == 0 && !change.scaling) return RSP_OK;
    const char *flag = change.scaling ? "--rope-scaling" : "--rope-theta";
    if (!config->architecture->rope)
        return RSP_FAIL(RSP_INVALID, "%s does not apply to a %s, which has no RoPE", flag,
                        config->architecture->class_name);
    RSP_TRY(edit(change, positions, root, config));
    return config_read(root, flag, config);
}
