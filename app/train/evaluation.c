#include "train/evaluation.h"

rsp_status evaluation_init(evaluation *e, learner *l, const inventory *data,
                           const runner_settings *settings) {
    *e = (evaluation){.learner = l};
    RSP_TRY(packer_init(&e->rows, data));
    return runner_init(&e->runner, settings, l->runner.decoder.config, &l->model, l->replica_group,
                       l->attention);
}

void evaluation_free(evaluation *e) {
    runner_free(&e->runner);
    packer_free(&e->rows);
}

rsp_status evaluation_run(evaluation *e, evaluation_result *result) {
    packer *from = &e->rows;
    double sum = 0;
    int64_t targets = 0;
    *from->positions = (data_position){0};
    do {
        RSP_TRY(rsp_group_agree(e->learner->group, packer_next_step(from)));
        RSP_TRY(learner_evaluate(e->learner, &e->runner, from->rows.items, from->rows.count, &sum));
        for (int64_t i = 0; i < from->rows.count; i++) targets += from->rows.items[i].targets;
    } while (!packer_ended_pass(from));
    *result = (evaluation_result){sum / (double)targets, targets};
    return RSP_OK;
}

double evaluation_progress(const evaluation *e, int64_t layer) {
    const packer *from = &e->rows;
    double in_round = (double)layer / (double)e->runner.decoder.config->layers, packed = 0;
    for (int64_t i = 0; i < from->pieces.count; i++)
        packed += (double)rsp_length(from->pieces.items[i].tokens);
    double ahead = packed * (1 - learner_progress(e->learner, in_round));
    return ((double)from->positions->tokens - ahead) / (double)from->inventory->tokens;
}
