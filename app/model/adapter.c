#include "model/adapter.h"

#include "io/model_files.h"
#include "model/adapter_config.h"
#include "model/architectures.h"

static rsp_status in_config(const adapter *a, rsp_status status) {
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "%s: %s", a->config_path, rsp_last_error());
}

rsp_status adapter_read_config(const char *folder, adapter *a) {
    RSP_TRY(path_join(a->config_path, folder, ADAPTER_CONFIG_FILE));
    RSP_TRY(json_read_file(a->config_path, &a->config));
    return in_config(a, adapter_config_check(a->config));
}

rsp_status adapter_open_weights(const char *folder, adapter *a) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, folder, ADAPTER_WEIGHTS_FILE));
    if (path_exists(path)) return weights_open_file(path, &a->stored);
    return RSP_FAIL(RSP_INVALID,
                    "%s has no " ADAPTER_WEIGHTS_FILE
                    " beside it; save the adapter in that format with peft's save_pretrained, or give "
                    "--no-adapter for the base model alone",
                    a->config_path);
}

void adapter_close(adapter *a) {
    weights_close(a->stored);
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
    char name[2 * sizeof m->name];
    snprintf(name, sizeof name, "%s%s.%s", PREFIX, m->name, ending);
    const stored_tensor *found = weights_find(m->adapter->stored, name);
    if (!found) found = weights_find(m->adapter->stored, name + strlen(PREFIX));
    if (found) m->is_used[found - weights_at(m->adapter->stored, 0)] = true;
    return found;
}

static const stored_tensor *take_either(const module *m, const char *ending, const char *other) {
    const stored_tensor *found = take(m, ending);
    return found ? found : take(m, other);
}

/* For modules_to_save, trained biases, and embeddings that were saved with the adapter. */
static rsp_status replace(adapted_tensor *t, const stored_tensor *whole) {
    if (!whole) return RSP_OK;
    RSP_TRY(stored_check_shape(whole, t->stored->shape));
    t->stored = whole;
    return RSP_OK;
}

static rsp_status lacks(const module *m, const char *part) {
    return RSP_FAIL(RSP_INVALID, "%s lacks the %s of %s; save or download the adapter again",
                    weights_at(m->adapter->stored, 0)->path, part, m->name);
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
    if (!json_is_true(json_get(m->adapter->config, "use_dora"))) return RSP_OK;
    const stored_tensor *magnitudes = take_either(m, "lora_magnitude_vector", "lora_magnitude_vector.weight");
    if (!magnitudes) return lacks(m, "lora_magnitude_vector");
    RSP_TRY(stored_check_shape(magnitudes, (tensor_shape){1, {outputs}}));
    return adapted_set_magnitudes(m->weight, magnitudes);
}

static rsp_status add_bias(const module *m, double scale) {
    bool is_wanted = m->bias && json_is_true(json_get(m->adapter->config, "lora_bias"));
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
    RSP_TRY(in_config(m->adapter, check_selected(m)));
    RSP_TRY(in_config(m->adapter, adapter_config_scale(m->adapter->config, m->name, rank, &scale)));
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
    for (int64_t i = 0; i < weights_count(m.adapter->stored); i++) {
        const stored_tensor *extra = weights_at(m.adapter->stored, i);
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
    RSP_TRY(RSP_NEW(m.is_used, weights_count(a->stored)));
    rsp_status status = adapt_all(m, config, all, tensors);
    free(m.is_used);
    return status;
}
