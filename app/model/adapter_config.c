#include "model/adapter_config.h"

#include <math.h>

#include "io/file.h"
#include "io/tokenizer/pattern.h"
#include "model/settings.h"

/* Settings */

/* The weights' names and shapes tell the rest of what these say. */
static const char *const APPLIED[] = {"peft_type",
                                      "base_model_name_or_path",
                                      "r",
                                      "lora_alpha",
                                      "use_rslora",
                                      "use_dora",
                                      "rank_pattern",
                                      "alpha_pattern",
                                      "target_modules",
                                      "exclude_modules",
                                      "layers_to_transform",
                                      "layers_pattern",
                                      "modules_to_save",
                                      "bias",
                                      "lora_bias",
                                      "fan_in_fan_out",
                                      "ensure_weight_tying",
                                      "init_lora_weights",
                                      NULL};

/* They describe how the adapter was trained, or belong to another setting. */
static const char *const WITHOUT_EFFECT[] = {"task_type",
                                             "peft_version",
                                             "auto_mapping",
                                             "revision",
                                             "inference_mode",
                                             "runtime_config",
                                             "lora_dropout",
                                             "megatron_core",
                                             "qalora_group_size",
                                             "loftq_config",
                                             "eva_config",
                                             "corda_config",
                                             NULL};

/* The others, such as PiSSA and LoftQ, also change the base model's weights. */
static const char *const PLAIN_INITIALIZATIONS[] = {"true",    "false",          "null", "\"gaussian\"",
                                                    "\"eva\"", "\"orthogonal\"", NULL};

static const char *const SWITCHED_OFF[] = {"null", "false", "[]", "{}", NULL};

static rsp_status refuse(const char *name, json *value) {
    return RSP_FAIL(RSP_UNSUPPORTED, "%.80s %.80s is not supported; " ADAPTER_WAY_OUT, name,
                    json_show(value));
}

rsp_status adapter_config_check(json *config) {
    json *type = json_get(config, "peft_type"), *start = json_get(config, "init_lora_weights");
    if (!json_is_text(type, "LORA")) return refuse("peft_type", type);
    if (!string_is_among(json_show(start), PLAIN_INITIALIZATIONS)) return refuse("init_lora_weights", start);
    JSON_EACH (config, member) {
        if (!string_is_among(member.key, APPLIED) && !string_is_among(member.key, WITHOUT_EFFECT) &&
            !string_is_among(json_show(member.value), SWITCHED_OFF))
            return refuse(member.key, member.value);
    }
    return RSP_OK;
}

/* Names of modules */

/* Whether `before`, then the expression, matches all of the name. */
static rsp_status match(const char *before, const char *expression, const char *module, bool *matches) {
    byte_list whole = {0};
    pattern compiled = {0};
    rsp_status status;
    const char *const parts[] = {"^", before, "(?:", expression, ")$"};
    for (int64_t i = 0; i < RSP_COUNT(parts); i++)
        RSP_TRY_OR_DONE(bytes_append(&whole, parts[i], (int64_t)strlen(parts[i])));
    RSP_TRY_OR_DONE(pattern_compile_pcre2(&compiled, whole.items, 0));
    *matches = pattern_matches(&compiled, (byte_span){module, (int64_t)strlen(module)});
done:
    pattern_free(&compiled);
    free(whole.items);
    return status;
}

/* `names` is a regular expression, or a list of names' last parts. */
static rsp_status is_named(json *names, const char *module, bool *found) {
    *found = json_is_text(names, "all-linear");
    if (!*found && json_as_text(names).bytes) return match("", json_as_text(names).bytes, module, found);
    for (int64_t i = 0; i < json_length(names) && !*found; i++) {
        byte_span name = json_as_text(json_at(names, i));
        int64_t start = (int64_t)strlen(module) - name.length;
        *found = name.bytes && start >= 0 && string_ends_with(module, name.bytes) &&
                 (start == 0 || module[start - 1] == '.');
    }
    return RSP_OK;
}

/* `layers` is a number or a list of them. */
static bool is_in_layers(json *layers, const char *module) {
    const char *number = module;
    while ((number = strchr(number, '.')) && !strspn(++number, "0123456789")) continue;
    if (!layers || json_length(layers) == 0 || !number) return true;
    int64_t own = strtoll(number, NULL, 10), layer;
    for (int64_t i = 0; i < json_length(layers); i++)
        if (json_as_integer(json_at(layers, i), &layer) && layer == own) return true;
    return json_as_integer(layers, &layer) && layer == own;
}

rsp_status adapter_config_selects(json *config, const char *module, bool *selects) {
    json *targets = json_get(config, "target_modules");
    bool is_excluded;
    RSP_TRY(is_named(targets, module, selects));
    RSP_TRY(is_named(json_get(config, "exclude_modules"), module, &is_excluded));
    *selects = (*selects || !targets) && !is_excluded &&
               is_in_layers(json_get(config, "layers_to_transform"), module);
    return RSP_OK;
}

/* The first pattern that matches the name's last parts wins over the common setting. */
static rsp_status read_for_module(json *config, const char *common, const char *by_pattern,
                                  const char *module, double *number) {
    json *chosen = json_get(config, common), *patterns = json_get(config, by_pattern);
    bool matches = false;
    if (patterns && !json_is_object(patterns)) return refuse(by_pattern, patterns);
    JSON_EACH (patterns, member) {
        RSP_TRY(match("(?:.*\\.)?", member.key, module, &matches));
        if (!matches) continue;
        chosen = member.value;
        break;
    }
    if (!chosen || (json_as_real(chosen, number) && isfinite(*number))) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s has %.60s; it must be a number", matches ? by_pattern : common,
                    json_show(chosen));
}

rsp_status adapter_config_scale(json *config, const char *module, int64_t rank, double *scale) {
    double stated_rank = 8, alpha = 8; /* peft's defaults */
    bool by_root = false;
    RSP_TRY(read_for_module(config, "r", "rank_pattern", module, &stated_rank));
    RSP_TRY(read_for_module(config, "lora_alpha", "alpha_pattern", module, &alpha));
    RSP_TRY(setting_switch(config, "use_rslora", &by_root));
    *scale = alpha / (by_root ? sqrt(stated_rank) : stated_rank);
    if (stated_rank == (double)rank) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "r is %g for %s, but its weights have rank %" PRId64 "; are both files of one adapter?",
                    stated_rank, module, rank);
}
