#include "train/source_model.h"

#include "base/integer.h"
#include "io/hub.h"

/* The config comes first, so that a model that would be refused is not downloaded. */
static rsp_status open_here(const char *name, int files, bool notes, source_model *model) {
    RSP_TRY(hub_resolve(name, HUB_CONFIG, &model->folder));
    RSP_TRY(config_read(model->folder, notes, &model->config));
    free(model->folder);
    model->folder = NULL;
    RSP_TRY(hub_resolve(name, HUB_CONFIG | HUB_WEIGHTS | files, &model->folder));
    parameters described;
    rsp_status status = parameters_describe(&model->config, &described);
    model->parameter_count = parameters_count(&described);
    if (status == RSP_OK) status = weights_open(model->folder, &model->weights);
    if (status == RSP_OK) status = parameters_check(&described, model->weights);
    parameters_free(&described);
    return status;
}

/* Rank 0 goes first, so that the others find its downloads in a shared cache. */
rsp_status source_model_open(const launch *l, const char *name, int files, source_model *model) {
    *model = (source_model){0};
    RSP_TRY(rsp_group_agree(l->group, l->leads ? open_here(name, files, true, model) : RSP_OK));
    if (!l->group) return RSP_OK;
    rsp_status status = l->leads ? RSP_OK : open_here(name, files, false, model);
    const model_config *c = &model->config;
    const rsp_fact facts[] = {
        {"the model's number of parameters", RSP_COUNTED, .count = model->parameter_count},
        {"the model's rms_norm_eps", RSP_MEASURED, .measure = c->norm_epsilon},
        {"the model's pad_token_id", RSP_COUNTED, .count = c->pad_token},
        /* In single precision: two C libraries may differ in pow's last bit. */
        {"the model's slowest RoPE frequency", RSP_MEASURED,
         .measure = (float)c->rope.per_position[rsp_max(c->rope.count - 1, 0)]},
    };
    return rsp_agree_on(l->group, status, facts, RSP_COUNT(facts));
}

void source_model_close(source_model *model) {
    weights_close(model->weights);
    free(model->folder);
}
