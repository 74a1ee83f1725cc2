/* Checks a LoRA adapter as peft writes it, and finds the place of each of its tensors in the base model. */
#include "model/adapter.h"

#include <math.h>

#include "formats/json.h"
#include "formats/model_folder.h"
#include "model/architectures.h"
#include "os/file.h"
#include "os/message.h"
#include "tokenizer/pattern.h"

#define ADAPTER_WAY_OUT "merge it with peft's merge_and_unload, or give --no-adapter for the base model alone"

/* adapter_config.json */

/* These settings are applied. The weights' names and shapes tell the rest. */
static const char *const APPLIED[] = {
    "peft_type",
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
    NULL,
};

/* These describe how the adapter was trained, or belong to another setting. */
static const char *const WITHOUT_EFFECT[] = {
    "task_type",    "peft_version",  "auto_mapping",      "revision",     "inference_mode", "runtime_config",
    "lora_dropout", "megatron_core", "qalora_group_size", "loftq_config", "eva_config",     "corda_config",
    NULL,
};

/* Other initializations, such as PiSSA and LoftQ, also change the base model's weights. */
static const char *const PLAIN_INITIALIZATIONS[] = {"true",    "false",          "null", "\"gaussian\"",
                                                    "\"eva\"", "\"orthogonal\"", NULL};

static const char *const SWITCHED_OFF[] = {"null", "false", "[]", "{}", NULL};

static rsp_status refuse(const char *name, json *value) {
    return RSP_FAIL(RSP_UNSUPPORTED, "%.80s %.80s is not supported; " ADAPTER_WAY_OUT, name,
                    json_show(value));
}

/* Refuses any setting that is not known to leave the adapter a plain change of weights. */
static rsp_status adapter_config_check(json *config) {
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
static rsp_status match(const char *before, const char *expression, const char *module_name, bool *matches) {
    char *whole;
    pattern compiled = {0};
    if (asprintf(&whole, "^%s(?:%s)$", before, expression) < 0)
        return RSP_FAIL(RSP_NO_MEMORY, "out of memory for a pattern");
    rsp_status status = pattern_compile_pcre2(&compiled, whole, 0);
    *matches = status == RSP_OK && pattern_matches(&compiled, span_of_string(module_name));
    pattern_free(&compiled);
    free(whole);
    return status;
}

/* `names` is a regular expression, or a list of names' last parts. */
static rsp_status is_named(json *names, const char *module_name, bool *found) {
    *found = json_is_text(names, "all-linear");
    if (!*found && json_as_text(names).bytes) return match("", json_as_text(names).bytes, module_name, found);
    for (int64_t i = 0; i < json_length(names) && !*found; i++) {
        byte_span name = json_as_text(json_at(names, i));
        int64_t start = (int64_t)strlen(module_name) - name.length;
        *found = name.bytes && start >= 0 && string_ends_with(module_name, name.bytes) &&
                 (start == 0 || module_name[start - 1] == '.');
    }
    return RSP_OK;
}

/* `layers` is a number or a list of them. */
static bool is_in_layers(json *layers, const char *module_name) {
    const char *number = module_name;
    while ((number = strchr(number, '.')) && !strspn(++number, "0123456789")) continue;
    if (!layers || json_length(layers) == 0 || !number) return true;
    int64_t own = strtoll(number, NULL, 10), layer;
    for (int64_t i = 0; i < json_length(layers); i++)
        if (json_as_integer(json_at(layers, i), &layer) && layer == own) return true;
    return json_as_integer(layers, &layer) && layer == own;
}

static rsp_status adapter_config_selects(json *config, const char *module_name, bool *selects) {
    json *targets = json_get(config, "target_modules");
    bool is_excluded;
    RSP_TRY(is_named(targets, module_name, selects));
    RSP_TRY(is_named(json_get(config, "exclude_modules"), module_name, &is_excluded));
    *selects = (*selects || !targets) && !is_excluded &&
               is_in_layers(json_get(config, "layers_to_transform"), module_name);
    return RSP_OK;
}

/* The first pattern that matches the name's last parts wins over the common setting. */
static rsp_status read_for_module(json *config, const char *common, const char *by_pattern,
                                  const char *module_name, double *number) {
    json *chosen = json_get(config, common), *patterns = json_get(config, by_pattern);
    bool matches = false;
    if (patterns && !json_is_object(patterns)) return refuse(by_pattern, patterns);
    JSON_EACH (patterns, member) {
        RSP_TRY(match("(?:.*\\.)?", member.key, module_name, &matches));
        if (!matches) continue;
        chosen = member.value;
        break;
    }
    if (!chosen || (json_as_real(chosen, number) && isfinite(*number))) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s has %.60s; it must be a number", matches ? by_pattern : common,
                    json_show(chosen));
}

/* Gives the factor of a module's B A. Fails unless the config gives the module this rank. */
static rsp_status adapter_config_scale(json *config, const char *module_name, int64_t rank, double *scale) {
    double stated_rank = 8, alpha = 8; /* peft's defaults */
    bool by_root = false;
    RSP_TRY(read_for_module(config, "r", "rank_pattern", module_name, &stated_rank));
    RSP_TRY(read_for_module(config, "lora_alpha", "alpha_pattern", module_name, &alpha));
    RSP_TRY(json_read_boolean(config, "use_rslora", &by_root));
    *scale = alpha / (by_root ? sqrt(stated_rank) : stated_rank);
    if (stated_rank == (double)rank) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "r is %g for %s, but its weights have rank %" PRId64 "; are both files of one adapter?",
                    stated_rank, module_name, rank);
}

/* Opening */

rsp_status adapter_read_config(const char *folder, adapter *a) {
    RSP_TRY(path_format(a->config_path, "%s", PATH_IN(folder, ADAPTER_CONFIG_FILE)));
    RSP_TRY(json_read_file(a->config_path, &a->config));
    return error_in(a->config_path, adapter_config_check(a->config));
}

rsp_status adapter_open_weights(const char *folder, adapter *a) {
    const char *path = PATH_IN(folder, ADAPTER_WEIGHTS_FILE);
    if (path_exists(path)) return weights_open_file(path, &a->stored);
    return RSP_FAIL(RSP_INVALID,
                    "%s has no " ADAPTER_WEIGHTS_FILE
                    " beside it; save the adapter in that format with peft's save_pretrained, or give "
                    "--no-adapter for the base model alone",
                    a->config_path);
}

void adapter_close(adapter *a) {
    weights_close(&a->stored);
    json_free(a->config);
}

/* One module */

typedef struct module {
    const adapter *adapter;
    bool *is_used; /* by tensor of the adapter */
    char name[sizeof(((named_tensor *)0)->name)];
    const named_tensor *described;
    adapted_tensor *weight, *bias; /* the bias may be NULL */
    bool is_transposed;
} module;

/* The module's tensor with this ending, or NULL. A PeftModel puts a prefix before the names. */
static const stored_tensor *take(const module *m, const char *ending) {
    static const char PREFIX[] = "base_model.model.";
    const char *name = FORMAT(2 * sizeof m->name, "%s%s.%s", PREFIX, m->name, ending);
    const stored_tensor *found = weights_find(&m->adapter->stored, name);
    if (!found) found = weights_find(&m->adapter->stored, name + strlen(PREFIX));
    if (found) m->is_used[found - m->adapter->stored.tensors.items] = true;
    return found;
}

static const stored_tensor *take_either(const module *m, const char *ending, const char *other) {
    const stored_tensor *found = take(m, ending);
    return found ? found : take(m, other);
}

/* Replaces a whole tensor, for modules_to_save, trained biases, and embeddings that were saved with the
 * adapter. */
static rsp_status replace(adapted_tensor *t, const stored_tensor *whole) {
    if (!whole) return RSP_OK;
    RSP_TRY(stored_check_shape(whole, t->stored->shape));
    t->stored = whole;
    return RSP_OK;
}

static rsp_status lacks(const module *m, const char *part) {
    return RSP_FAIL(RSP_INVALID, "%s lacks the %s of %s; save or download the adapter again",
                    m->adapter->stored.tensors.items->path, part, m->name);
}

/* peft may extend an embedding's adapter to a tied head, so only the layers' modules must be named. */
static rsp_status check_selected(const module *m) {
    bool selects;
    RSP_TRY(adapter_config_selects(m->adapter->config, m->name, &selects));
    if (selects || m->described->slot == EMBEDDING || m->described->slot == HEAD) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "its target_modules leave out %s, which has weights; are both files of one adapter?",
                    m->name);
}

static rsp_status add_dora(const module *m, int64_t outputs) {
    if (!json_is_on(m->adapter->config, "use_dora")) return RSP_OK;
    const stored_tensor *magnitudes = take_either(m, "lora_magnitude_vector", "lora_magnitude_vector.weight");
    if (!magnitudes) return lacks(m, "lora_magnitude_vector");
    RSP_TRY(stored_check_shape(magnitudes, (tensor_shape){1, {outputs}}));
    return adapted_set_magnitudes(m->weight, magnitudes);
}

static rsp_status add_bias(const module *m, double scale) {
    bool is_wanted = m->bias && json_is_on(m->adapter->config, "lora_bias");
    const stored_tensor *vector = is_wanted ? take(m, "lora_B.bias") : NULL;
    if (!vector) return RSP_OK;
    RSP_TRY(stored_check_shape(vector, m->bias->stored->shape));
    return adapted_add_vector(m->bias, vector, scale);
}

static rsp_status add_lora(const module *m) {
    const stored_tensor *a = take_either(m, "lora_A.weight", "lora_embedding_A"),
                        *b = take_either(m, "lora_B.weight", "lora_embedding_B");
    if (!a && !b) return RSP_OK;
    if (!a || !b) return lacks(m, a ? "lora_B" : "lora_A");
    const int64_t *sizes = m->described->shape.sizes;
    int64_t rank = rsp_max(a->shape.sizes[0], 1), outputs = sizes[m->is_transposed],
            inputs = sizes[!m->is_transposed];
    double scale;
    RSP_TRY(stored_check_shape(a, (tensor_shape){2, {rank, inputs}}));
    RSP_TRY(stored_check_shape(b, (tensor_shape){2, {outputs, rank}}));
    RSP_TRY(error_in(m->adapter->config_path, check_selected(m)));
    RSP_TRY(
        error_in(m->adapter->config_path, adapter_config_scale(m->adapter->config, m->name, rank, &scale)));
    RSP_TRY(adapted_add_lora(m->weight, a, b, scale, m->is_transposed));
    RSP_TRY(add_dora(m, outputs));
    return add_bias(m, scale);
}

static rsp_status adapt(const module *m) {
    RSP_TRY(replace(m->weight, take_either(m, "base_layer.weight", "weight")));
    if (m->bias) RSP_TRY(replace(m->bias, take_either(m, "base_layer.bias", "bias")));
    return m->described->shape.dims == 2 && m->weight->rank == 0 ? add_lora(m) : RSP_OK;
}

/* All modules */

/* A unit's biases follow its weights. */
static adapted_tensor *find_bias(const module *m, const parameters *all, adapted_tensor *tensors) {
    const named_tensor *end = all->tensors.items + all->tensors.count;
    for (const named_tensor *t = m->described; t < end && t->unit == m->described->unit; t++)
        if (t->is_bias && strncmp(t->name, m->name, strlen(m->name)) == 0 && t->name[strlen(m->name)] == '.')
            return tensors + (t - all->tensors.items);
    return NULL;
}

static rsp_status adapt_all(module m, const model_config *config, const parameters *all,
                            adapted_tensor *tensors) {
    for (int64_t i = 0; i < all->tensors.count; i++) {
        const named_tensor *t = m.described = &all->tensors.items[i];
        if (t->is_bias) continue;
        snprintf(m.name, sizeof m.name, "%.*s", (int)(strrchr(t->name, '.') - t->name), t->name);
        m.weight = &tensors[i], m.bias = find_bias(&m, all, tensors);
        m.is_transposed =
            t->unit == EMBEDDING_UNIT || (t->slot != HEAD && config->architecture->stores_transposed);
        RSP_TRY(adapt(&m));
        if (t->slot != HEAD || strcmp(m.name, USUAL_HEAD) == 0) continue;
        snprintf(m.name, sizeof m.name, USUAL_HEAD);
        RSP_TRY(adapt(&m));
    }
    for (int64_t i = 0; i < m.adapter->stored.tensors.count; i++) {
        const stored_tensor *extra = &m.adapter->stored.tensors.items[i];
        if (!m.is_used[i])
            return RSP_FAIL(RSP_UNSUPPORTED,
                            "%s: the tensor %.200s has no place in the base model; " ADAPTER_WAY_OUT,
                            extra->path, extra->name);
    }
    return RSP_OK;
}

rsp_status adapter_apply(const adapter *a, const model_config *config, const parameters *all,
                         adapted_tensor *tensors) {
    module m = {.adapter = a};
    RSP_TRY(RSP_NEW(m.is_used, a->stored.tensors.count));
    rsp_status status = adapt_all(m, config, all, tensors);
    free(m.is_used);
    return status;
}
