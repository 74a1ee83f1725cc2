/* Lists a model's tensors and lays them out in units, by the tables of its architecture. */
#include "model/parameters.h"

#include "model/architectures.h"

static bool has_bias(const model_config *c, slot weight) {
    switch (weight) {
    case QKV: return c->attention_bias || c->qkv_bias;
    case ATTENTION_OUT: return c->attention_bias;
    case UP:
    case DOWN: return c->mlp_bias;
    case ATTENTION_NORM:
    case MLP_NORM:
    case FINAL_NORM: return c->layer_norm;
    default: return false;
    }
}

static rsp_status add_tensor(parameters *all, const model_config *c, int64_t index, const char *prefix,
                             const module_row *row, slot place) {
    const int64_t widths[WIDTHS] = {[NO_WIDTH] = 1,
                                    [HIDDEN] = c->hidden,
                                    [QUERIES] = c->heads * c->head_dim,
                                    [KEYS] = c->kv_heads * c->head_dim,
                                    [ALL_HEADS] = (c->heads + 2 * c->kv_heads) * c->head_dim,
                                    [HEAD_DIM] = c->head_dim,
                                    [INNER] = c->intermediate,
                                    [VOCABULARY] = c->vocabulary,
                                    [POSITIONS] = c->max_positions};
    int64_t holder = is_of_norm(place) ? all->norms_unit : index, *filled = &all->units.items[holder].count;
    rsp_range *at = &all->units.items[index].slots[place];
    bool is_bias = place != row->slot, is_matrix = !is_bias && row->inputs != NO_WIDTH;
    bool transposed = is_matrix && c->architecture->stores_transposed && place >= QKV && place <= DOWN;
    int64_t outputs = widths[row->outputs], inputs = is_matrix ? widths[row->inputs] : 1;
    named_tensor tensor = {
        .shape = {1 + is_matrix, {transposed ? inputs : outputs, transposed ? outputs : inputs}},
        .stored_type = RSP_F32,
        .is_bias = is_bias,
        .slot = place,
        .unit = holder,
        .offset = *filled,
        .count = outputs * inputs};
    snprintf(tensor.name, sizeof tensor.name, "%s%s.%s", prefix, row->name, is_bias ? "bias" : "weight");
    if (rsp_length(*at) == 0) at->start = *filled;
    at->end = *filled += tensor.count;
    all->count += tensor.count;
    return RSP_PUSH(all->tensors, tensor);
}

/* Gives a unit the slots from `first` to `last`. */
static rsp_status fill_unit(parameters *all, const model_config *c, int64_t index, const char *prefix,
                            slot first, slot last) {
    const architecture *a = c->architecture;
    for (slot place = first; place <= last; place++)
        for (int64_t list = 0; list < RSP_COUNT(a->modules) && a->modules[list]; list++)
            for (const module_row *row = a->modules[list]; row->name; row++)
                if (row->slot == place || (row->slot + 1 == place && has_bias(c, row->slot)))
                    RSP_TRY(add_tensor(all, c, index, prefix, row, place));
    return RSP_OK;
}

rsp_status parameters_describe(const model_config *config, parameters *all) {
    const architecture *a = config->architecture;
    *all = (parameters){.norms_unit = layer_unit(config->layers)};
    while (all->units.count <= all->norms_unit + !config->tied_head) RSP_TRY(RSP_PUSH(all->units, (unit){0}));
    RSP_TRY(fill_unit(all, config, EMBEDDING_UNIT, a->body, EMBEDDING, POSITION_EMBEDDING));
    for (int layer = 0; layer < config->layers; layer++) {
        const char *prefix = FORMAT(32, "%s%s%d.", a->body, a->layers, layer);
        RSP_TRY(fill_unit(all, config, layer_unit(layer), prefix, ATTENTION_NORM, DOWN_BIAS));
    }
    RSP_TRY(fill_unit(all, config, all->norms_unit, a->body, FINAL_NORM, FINAL_NORM_BIAS));
    if (config->tied_head) return RSP_OK;
    return add_tensor(all, config, head_unit(config), "", &(module_row){a->head, HEAD, VOCABULARY, HIDDEN},
                      HEAD);
}

void parameters_drop_head(parameters *all) {
    all->count -= all->units.items[--all->units.count].count;
    all->tensors.count--;
}

void parameters_free(parameters *all) {
    free(all->units.items);
    free(all->tensors.items);
}
