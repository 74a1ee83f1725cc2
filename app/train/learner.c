#include "train/learner.h"

#include <math.h>

#include "attention/executor.h"
#include "loss/objective.h"

rsp_status learner_check(const learner_settings *settings, int degree) {
    RSP_TRY(rsp_isa_choose(settings->kernels.isa, &(int){0}));
    RSP_TRY(rsp_check_objective(&settings->objective));
    sharder trial;
    rsp_status status =
        sharder_init(&trial, 0, degree, config_shape(settings->config), settings->splitting, 0);
    if (status == RSP_OK) status = sharder_cut(&trial, &(dataset){0}, NULL, &(row){0}, &(shard){0});
    sharder_free(&trial);
    return status;
}

static rsp_status set_up(learner *l, const learner_settings *s) {
    int rank = l->group->rank, degree = l->group->degree;
    RSP_TRY(rsp_reserve_workspace(l->attention, s->attention_bytes));
    RSP_TRY(parameters_describe(s->config, &l->parameters));
    RSP_TRY(parameters_load(&l->parameters, s->weights, s->keep != KEEP_NOTHING));
    RSP_TRY(decoder_init(&l->decoder, s->config, &l->parameters, l->attention,
                         most_shard_tokens(s->most_row_tokens, degree), s->keep));
    RSP_TRY(
        sharder_init(&l->sharder, rank, degree, config_shape(s->config), s->splitting, s->most_row_tokens));
    return RSP_NEW(l->room, rsp_max(LEARNER_ROOM_FLOATS, degree));
}

/* A sample of each tensor tells one checkpoint from another. */
static uint64_t hash_weights(const parameters *all) {
    enum { SAMPLE = 4096 };
    uint64_t hash = 0;
    for (int64_t i = 0; i < all->tensors.count; i++) {
        const named_tensor *tensor = &all->tensors.items[i];
        hash = rsp_hash_bytes(hash, all->units.items[tensor->unit].values + tensor->offset,
                              rsp_min(tensor->count, SAMPLE) * (int64_t)sizeof(float));
    }
    return hash;
}

rsp_status learner_init(learner *l, rsp_group *group, const learner_settings *settings, timeline *phases) {
    *l = (learner){.group = group, .objective = settings->objective, .temperature = settings->temperature};
    RSP_TRY(rsp_attention_create(group, &settings->kernels, &l->attention));
    rsp_status status = set_up(l, settings);
    l->decoder.phases = phases;
    rsp_fact same_weights = {"the model's weights", RSP_HASHED,
                             .hash = status == RSP_OK ? hash_weights(&l->parameters) : 0};
    return rsp_agree_on(group, status, &same_weights, 1);
}

void learner_free(learner *l) {
    row_loss_free(&l->loss);
    sharder_free(&l->sharder);
    decoder_free(&l->decoder);
    parameters_free(&l->parameters);
    rsp_attention_destroy(l->attention);
    free(l->room);
}

static rsp_status sum_gradients(learner *l, double *norm) {
    double squares = 0;
    for (unit *u = l->parameters.units.items; u < l->parameters.units.items + l->parameters.units.count;
         u++) {
        rsp_range slice = learner_slice(l, u);
        RSP_TRY(rsp_reduce_scatter(l->group, u->gradients, u->count, l->room,
                                   rsp_max(LEARNER_ROOM_FLOATS, l->group->degree)));
        squares += l->decoder.kernels->sum_of_squares(l->decoder.cpu->pool, u->gradients + slice.start,
                                                      rsp_length(slice));
    }
    RSP_TRY(rsp_sum_over_ranks(l->group, &squares));
    *norm = sqrt(squares);
    return RSP_OK;
}

static rsp_status cut_row(learner *l, const dataset *data, const int32_t *labels, const row *whole,
                          shard *own) {
    const model_config *config = l->decoder.config;
    RSP_TRY(sharder_cut(&l->sharder, data, labels, whole, own));
    own->predictions.temperature = l->temperature;
    RSP_TRY(row_loss_prepare(&l->loss, &l->sharder, data, whole));
    return rsp_head_reserve(&l->decoder.head, config->hidden, config->vocabulary, own->predictions.count);
}

rsp_status learner_forward(learner *l, const dataset *data, const int32_t *labels, const row *whole,
                           shard *own) {
    RSP_TRY(rsp_group_agree(l->group, cut_row(l, data, labels, whole, own)));
    return decoder_forward(&l->decoder, own);
}

/* A term's weight comes from the whole step, so losses and gradients are plain sums over rows and ranks. */
rsp_status learner_step(learner *l, const dataset *data, const row *rows, int64_t count,
                        step_result *result) {
    *result = (step_result){0};
    rsp_objective objective = l->objective;
    for (int64_t i = 0; i < count; i++) {
        objective.step_count +=
            objective.reduction == RSP_REDUCE_TOKEN ? rows[i].targets : rows[i].piece_count;
        result->tokens += rows[i].tokens;
        result->targets += rows[i].targets;
        result->flops += decoder_flops(l->decoder.config, rows[i].tokens, rows[i].targets, rows[i].pairs);
    }
    timeline_mark(l->decoder.phases, "clear gradients", -1);
    for (int64_t i = 0; i < l->parameters.units.count; i++)
        clear_floats(l->decoder.cpu, l->parameters.units.items[i].gradients,
                     l->parameters.units.items[i].count);
    for (int64_t i = 0; i < count; i++) {
        shard own;
        timeline_mark(l->decoder.phases, "plan row", i);
        RSP_TRY(learner_forward(l, data, data->labels.items, &rows[i], &own));
        RSP_TRY(row_loss_learn(&l->loss, l->group, &l->decoder, &own, &objective, &result->metrics));
    }
    timeline_mark(l->decoder.phases, "sum gradients", -1);
    return sum_gradients(l, &result->gradient_norm);
}

rsp_status learner_share(learner *l, bool gradients) {
    for (unit *u = l->parameters.units.items; u < l->parameters.units.items + l->parameters.units.count; u++)
        RSP_TRY(rsp_all_gather(l->group, gradients ? u->gradients : u->values, u->count, sizeof(float)));
    return RSP_OK;
}
