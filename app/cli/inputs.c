#include "cli/inputs.h"

#include "io/message.h"

rsp_status inputs_read_data(inputs *in, const char *path, reading how) {
    how.model_folder = in->model.folder, how.vocabulary = in->model.config.vocabulary;
    return dataset_read(path, how, &in->data);
}

static uint64_t hash_data(const inputs *in) {
    const dataset *data = &in->data;
    int64_t bytes = data->ids.count * (int64_t)sizeof(int32_t);
    uint64_t hash = rsp_hash_bytes(rsp_hash_bytes(0, data->ids.items, bytes), data->labels.items, bytes);
    for (policy p = 0; p < POLICIES; p++)
        hash =
            rsp_hash_bytes(hash, data->logprobs[p].items, data->logprobs[p].count * (int64_t)sizeof(float));
    for (const piece *p = in->rows.pieces.items; p && p < in->rows.pieces.items + in->rows.pieces.count;
         p++) {
        hash = rsp_hash_bytes(rsp_hash_bytes(hash, &p->tokens, sizeof p->tokens), &p->targets,
                              sizeof p->targets);
        hash = rsp_hash_bytes(hash, &p->record->advantage, sizeof p->record->advantage);
    }
    return hash;
}

rsp_status inputs_agree(const options *given, const inputs *in, rsp_status status) {
    if (!in->launch.group) return status;
    const rsp_fact facts[] = {
        {"--seq-len", RSP_COUNTED, .count = given->packing.seq_len},
        {"the data's number of tokens", RSP_COUNTED, .count = in->rows.tokens},
        {"the data", RSP_HASHED, .hash = status == RSP_OK ? hash_data(in) : 0},
        {"--temperature", RSP_MEASURED, .measure = given->temperature},
        {"--exact", RSP_HASHED, .hash = given->plan.exact},
        {"--no-share-prompts", RSP_HASHED, .hash = given->packing.copy_prompts},
    };
    return rsp_agree_on(in->launch.group, status, facts, RSP_COUNT(facts));
}

learner_settings inputs_learner(const options *given, const inputs *in) {
    learner_settings settings = options_learner(given, &in->launch);
    settings.config = &in->model.config, settings.weights = in->model.weights;
    settings.most_row_tokens = rows_most_tokens(&in->rows);
    settings.temperature = given->temperature;
    return settings;
}

static const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

void inputs_describe(const inputs *in) {
    const row_source *rows = &in->rows;
    const launch *l = &in->launch;
    int64_t documents = in->data.documents.count, computed = 0;
    message_print("%.1fM parameters; %" PRId64 " tokens in %" PRId64 " document%s, %" PRId64
                  " row%s a pass; %d rank%s of %d thread%s%s",
                  (double)in->model.parameter_count / 1e6, rows->tokens, documents, plural(documents),
                  rows->row_count, plural(rows->row_count), l->degree, plural(l->degree), l->threads,
                  plural(l->threads), l->group ? " over MPI" : "");
    for (int64_t i = 0; i < rows->row_count; i++) computed += rows->rows[i].tokens;
    if (computed < rows->tokens)
        message_print("with shared prompts, the rows hold %" PRId64 " tokens", computed);
    if (rows->longest_piece > in->model.config.max_positions)
        message_print("warning: positions go up to %" PRId64
                      ", past the model's max_position_embeddings of %" PRId64,
                      rows->longest_piece, in->model.config.max_positions);
}

void inputs_free(inputs *in) {
    rows_free(&in->rows);
    dataset_free(&in->data);
    source_model_close(&in->model);
    launch_free(&in->launch);
}
