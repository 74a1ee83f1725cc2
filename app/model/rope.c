/* Computes RoPE's frequencies under each kind of scaling. */
#include "model/rope.h"

#include <math.h>

#include "base/integer.h"
#include "formats/json.h"

typedef struct rope_settings {
    json *object;
    double theta, factor, dims;
    double max_positions, trained_positions;
} rope_settings;

/* Each kind of scaling divides a frequency by the factor, fully or in part. */
static void slow_down(rope_frequencies *rope, int64_t i, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    rope->per_position[i] *= 1 - share + share / factor;
}

static rsp_status scale_linear(const rope_settings *s, rope_frequencies *rope) {
    for (int64_t i = 0; i < rope->count; i++) slow_down(rope, i, s->factor, 1);
    return RSP_OK;
}

/* A frequency that makes few turns in the trained length is slowed, and one that makes many is kept. */
static rsp_status scale_llama3(const rope_settings *s, rope_frequencies *rope) {
    double few = NAN, many = NAN;
    RSP_TRY(json_read_positive(s->object, "low_freq_factor", &few));
    RSP_TRY(json_read_positive(s->object, "high_freq_factor", &many));
    if (!(few <= many))
        return RSP_FAIL(
            RSP_INVALID,
            "RoPE of type llama3 needs low_freq_factor, and a high_freq_factor that is no smaller");
    for (int64_t i = 0; i < rope->count; i++) {
        double turns = s->trained_positions * rope->per_position[i] / (2 * M_PI);
        slow_down(rope, i, s->factor, (many - turns) / (many - few));
    }
    return RSP_OK;
}

static double index_with_turns(const rope_settings *s, double turns) {
    return s->dims / 2 * log(s->trained_positions / (turns * 2 * M_PI)) / log(s->theta);
}

/* The same idea, with a ramp over the frequencies' indices. */
static rsp_status scale_yarn(const rope_settings *s, rope_frequencies *rope) {
    double many = 32, few = 1, numerator = 0, denominator = 0, growth = 0.1 * log(fmax(s->factor, 1));
    bool whole_indices = true;
    RSP_TRY(json_read_positive(s->object, "beta_fast", &many));
    RSP_TRY(json_read_positive(s->object, "beta_slow", &few));
    RSP_TRY(json_read_boolean(s->object, "truncate", &whole_indices));
    json_as_real(json_get(s->object, "mscale"), &numerator);
    json_as_real(json_get(s->object, "mscale_all_dim"), &denominator);
    rope->amplitude = numerator != 0 && denominator != 0
                          ? (1 + growth * numerator) / (1 + growth * denominator)
                          : 1 + growth;
    RSP_TRY(json_read_positive(s->object, "attention_factor", &rope->amplitude));

    double start = index_with_turns(s, many), end = index_with_turns(s, few);
    start = fmax(whole_indices ? floor(start) : start, 0);
    end = fmin(whole_indices ? ceil(end) : end, s->dims - 1);
    for (int64_t i = 0; i < rope->count; i++)
        slow_down(rope, i, s->factor, ((double)i - start) / (end == start ? 0.001 : end - start));
    return RSP_OK;
}

static const char *const SHARED_KEYS[] = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", NULL};

typedef struct rope_kind {
    const char *name;
    rsp_status (*scale)(const rope_settings *settings, rope_frequencies *rope);
    const char *keys[9];
} rope_kind;

static const rope_kind KINDS[] = {
    {"default", NULL, {NULL}},
    {"linear", scale_linear, {"factor"}},
    {"llama3", scale_llama3, {"factor", "low_freq_factor", "high_freq_factor"}},
    {"yarn",
     scale_yarn,
     {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
      "finetuned"}},
};

static rsp_status find_kind(json *object, const rope_kind **kind) {
    json *name = json_get(object, "rope_type") ? json_get(object, "rope_type") : json_get(object, "type");
    for (*kind = KINDS; name && !json_is_text(name, (*kind)->name);)
        if (++*kind == KINDS + RSP_COUNT(KINDS))
            return RSP_FAIL(RSP_UNSUPPORTED,
                            "RoPE of type %.60s is not supported; default, linear, llama3 and yarn are",
                            json_show(name));
    if (!object) return RSP_OK;
    if (!json_is_object(object))
        return RSP_FAIL(RSP_INVALID, "the RoPE settings are %.60s, not an object", json_show(object));
    JSON_EACH (object, member) {
        if (member.value && !string_is_among(member.key, SHARED_KEYS) &&
            !string_is_among(member.key, (*kind)->keys))
            return RSP_FAIL(RSP_UNSUPPORTED, "RoPE of type %s has no setting %.60s", (*kind)->name,
                            member.key);
    }
    return RSP_OK;
}

/* If a config has both spellings, the one that transformers reads wins. */
json *rope_object(json *config) {
    json *old = json_get(config, "rope_scaling");
    bool is_empty = json_is_object(old) && json_size(old) == 0;
    return old && !is_empty ? old : json_get(config, "rope_parameters");
}

/* If an architecture has its own name for a setting, versions of transformers differ on whether the usual
 * name counts too. */
static rsp_status read_spelled(json *config, const char *own, const char *usual, double *value) {
    RSP_TRY(json_read_positive(config, own, value));
    RSP_TRY(json_read_positive(rope_object(config), usual, value));
    double other = *value;
    RSP_TRY(json_read_positive(config, usual, &other));
    if (other == *value || strcmp(own, usual) == 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s is %g, but %s is %g; make them equal", usual, other, own, *value);
}

static rsp_status read_dims(json *config, const rope_spelling *spelling, int64_t head_dim, double *dims) {
    const char *usual = "partial_rotary_factor";
    double share = spelling->default_share;
    RSP_TRY(read_spelled(config, spelling->share ? spelling->share : usual, usual, &share));
    if (!spelling->share && share != 1)
        return RSP_FAIL(RSP_UNSUPPORTED, "the setting %s is %g, but only 1 is supported", usual, share);
    *dims = floor((double)head_dim * share);
    if (*dims >= 1 && 2 * ceil(*dims / 2) <= (double)head_dim) return RSP_OK;
    return RSP_FAIL(RSP_UNSUPPORTED, "head_dim is %" PRId64 ", of which RoPE would turn %g; it turns pairs",
                    head_dim, *dims);
}

rsp_status rope_read(json *config, const rope_spelling *spelling, int64_t head_dim, int64_t max_positions,
                     rope_frequencies *rope) {
    rope_settings s = {rope_object(config), 10000, NAN, 0, (double)max_positions, (double)max_positions};
    const rope_kind *kind;
    RSP_TRY(find_kind(s.object, &kind));
    RSP_TRY(read_spelled(config, spelling->theta, "rope_theta", &s.theta));
    RSP_TRY(read_dims(config, spelling, head_dim, &s.dims));
    RSP_TRY(json_read_positive(s.object, "original_max_position_embeddings", &s.trained_positions));
    RSP_TRY(json_read_positive(config, "original_max_position_embeddings", &s.trained_positions));
    if (kind->scale == scale_yarn) s.factor = s.max_positions / s.trained_positions;
    RSP_TRY(json_read_positive(s.object, "factor", &s.factor));
    if (kind->scale && isnan(s.factor))
        return RSP_FAIL(RSP_INVALID, "RoPE of type %s needs a factor", kind->name);

    *rope = (rope_frequencies){.count = (int64_t)ceil(s.dims / 2), .amplitude = 1};
    for (int64_t i = 0; i < rope->count; i++) rope->per_position[i] = pow(s.theta, -2 * (double)i / s.dims);
    return kind->scale ? kind->scale(&s, rope) : RSP_OK;
}
