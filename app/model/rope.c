#include "model/rope.h"

#include <math.h>

#include "base/integer.h"
#include "model/settings.h"

typedef struct rope_settings {
    json_object *object;
    double theta, factor;
    double max_positions, trained_positions;
} rope_settings;

/* Each kind slows a frequency by the factor, fully or in part. */
static void slow_down(rope_frequencies *rope, int64_t i, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    rope->per_position[i] *= 1 - share + share / factor;
}

static rsp_status scale_linear(const rope_settings *s, rope_frequencies *rope) {
    for (int64_t i = 0; i < rope->count; i++) slow_down(rope, i, s->factor, 1);
    return RSP_OK;
}

/* By how many turns a frequency makes in the trained length: few are slowed, many are kept. */
static rsp_status scale_llama3(const rope_settings *s, rope_frequencies *rope) {
    double few = NAN, many = NAN;
    RSP_TRY(setting_positive(s->object, "low_freq_factor", &few));
    RSP_TRY(setting_positive(s->object, "high_freq_factor", &many));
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

static double index_with_turns(const rope_settings *s, const rope_frequencies *rope, double turns) {
    return (double)rope->count * log(s->trained_positions / (turns * 2 * M_PI)) / log(s->theta);
}

/* The same idea, with a ramp over the frequencies' indices. */
static rsp_status scale_yarn(const rope_settings *s, rope_frequencies *rope) {
    double many = 32, few = 1, numerator = 0, denominator = 0, growth = 0.1 * log(fmax(s->factor, 1));
    bool whole_indices = true;
    RSP_TRY(setting_positive(s->object, "beta_fast", &many));
    RSP_TRY(setting_positive(s->object, "beta_slow", &few));
    RSP_TRY(setting_switch(s->object, "truncate", &whole_indices));
    json_as_real(json_get(s->object, "mscale"), &numerator);
    json_as_real(json_get(s->object, "mscale_all_dim"), &denominator);
    rope->amplitude = numerator != 0 && denominator != 0
                          ? (1 + growth * numerator) / (1 + growth * denominator)
                          : 1 + growth;
    RSP_TRY(setting_positive(s->object, "attention_factor", &rope->amplitude));

    double start = index_with_turns(s, rope, many), end = index_with_turns(s, rope, few);
    start = fmax(whole_indices ? floor(start) : start, 0);
    end = fmin(whole_indices ? ceil(end) : end, 2 * (double)rope->count - 1);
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

static rsp_status find_kind(json_object *object, const rope_kind **kind) {
    json_object *name =
        json_get(object, "rope_type") ? json_get(object, "rope_type") : json_get(object, "type");
    for (*kind = KINDS; name && !json_is_text(name, (*kind)->name);)
        if (++*kind == KINDS + RSP_COUNT(KINDS))
            return RSP_FAIL(RSP_UNSUPPORTED,
                            "RoPE of type %.60s is not supported; default, linear, llama3 and yarn are",
                            json_show(name));
    if (!object) return RSP_OK;
    if (!json_object_is_type(object, json_type_object))
        return RSP_FAIL(RSP_INVALID, "the RoPE settings are %.60s, not an object", json_show(object));
    json_object_object_foreach (object, key, value) {
        if (value && !is_among(key, SHARED_KEYS) && !is_among(key, (*kind)->keys))
            return RSP_FAIL(RSP_UNSUPPORTED, "RoPE of type %s has no setting %.60s", (*kind)->name, key);
    }
    double part = 1;
    RSP_TRY(setting_positive(object, "partial_rotary_factor", &part));
    return part == 1 ? RSP_OK
                     : RSP_FAIL(RSP_UNSUPPORTED,
                                "the setting partial_rotary_factor is %g, but only 1 is supported", part);
}

/* Where spellings meet, the one that transformers takes wins. */
rsp_status rope_read(json_object *config, int64_t head_dim, int64_t max_positions, rope_frequencies *rope) {
    json_object *old = json_get(config, "rope_scaling");
    bool has_old =
        old && !(json_object_is_type(old, json_type_object) && json_object_object_length(old) == 0);
    rope_settings s = {has_old ? old : json_get(config, "rope_parameters"), 10000, NAN, (double)max_positions,
                       (double)max_positions};
    const rope_kind *kind;
    RSP_TRY(find_kind(s.object, &kind));
    RSP_TRY(setting_positive(config, "rope_theta", &s.theta));
    RSP_TRY(setting_positive(s.object, "rope_theta", &s.theta));
    RSP_TRY(setting_positive(s.object, "original_max_position_embeddings", &s.trained_positions));
    RSP_TRY(setting_positive(config, "original_max_position_embeddings", &s.trained_positions));
    if (kind->scale == scale_yarn) s.factor = s.max_positions / s.trained_positions;
    RSP_TRY(setting_positive(s.object, "factor", &s.factor));
    if (kind->scale && isnan(s.factor))
        return RSP_FAIL(RSP_INVALID, "RoPE of type %s needs a factor", kind->name);

    *rope = (rope_frequencies){.count = head_dim / 2, .amplitude = 1};
    for (int64_t i = 0; i < rope->count; i++)
        rope->per_position[i] = pow(s.theta, -(double)i / (double)rope->count);
    return kind->scale ? kind->scale(&s, rope) : RSP_OK;
}

enum { TASK_TOKENS = 256 };

typedef struct table_job {
    const rope_frequencies *rope;
    const int64_t *positions;
    int64_t tokens;
    float *table;
} table_job;

static void fill_rows(void *context, int64_t task, int thread) {
    (void)thread;
    const table_job *job = context;
    const rope_frequencies *rope = job->rope;
    for (int64_t token = task * TASK_TOKENS; token < rsp_min((task + 1) * TASK_TOKENS, job->tokens);
         token++) {
        float *cosines = job->table + token * 2 * rope->count, *sines = cosines + rope->count;
        for (int64_t i = 0; i < rope->count; i++) {
            double angle = (double)job->positions[token] * rope->per_position[i];
            cosines[i] = (float)(rope->amplitude * cos(angle));
            sines[i] = (float)(rope->amplitude * sin(angle));
        }
    }
}

void rope_fill_table(rsp_pool *pool, const rope_frequencies *rope, const int64_t *positions, int64_t tokens,
                     float *table) {
    rsp_pool_run(pool, rsp_divide_up(tokens, TASK_TOKENS), fill_rows,
                 &(table_job){rope, positions, tokens, table});
}
