#include "train/outputs.h"

#include "io/durable.h"
#include "io/message.h"
#include "io/model_files.h"
#include "io/model_update.h"
#include "io/system_memory.h"
#include "train/saving.h"

/* A folder that rank 0 fills under a private name. */
typedef struct draft {
    rsp_group *group;
    char final[PATH_MAX], folder[PATH_MAX];
    const model_description
        *updates; /* if `final` holds an earlier model, whose files are then replaced in it */
} draft;

static rsp_status start_draft(draft *d, rsp_status named) {
    bool leads = rsp_group_rank(d->group) == 0;
    char inside[PATH_MAX];
    if (named == RSP_OK && d->updates) named = path_join(inside, d->final, MODEL_FOLDER);
    if (named == RSP_OK && leads) named = path_private(d->folder, d->updates ? inside : d->final);
    return rsp_group_agree(d->group, named == RSP_OK && leads ? folder_make(d->folder) : named);
}

/* `status` is the same on all ranks. */
static rsp_status finish_draft(draft *d, rsp_status status) {
    bool leads = rsp_group_rank(d->group) == 0;
    rsp_status own = status;
    if (status == RSP_OK && leads)
        own = d->updates ? model_update(d->updates, d->final, d->folder) : path_replace(d->final, d->folder);
    if (leads && (status != RSP_OK || d->updates)) path_remove(d->folder);
    return status == RSP_OK ? rsp_group_agree(d->group, own) : status;
}

/* Checkpoints */

static rsp_status save_moments(const slices *s, float *moments, const char *folder, const char *name,
                               int64_t step) {
    char path[PATH_MAX];
    RSP_TRY(rsp_group_agree(s->group, path_join(path, folder, name)));
    return save_tensors(s, moments, path, RSP_F32, step);
}

static rsp_status seal(const training *run, const training_state *state, const char *folder) {
    char to[PATH_MAX], from[PATH_MAX];
    RSP_TRY(path_join(to, folder, METRICS_FILE));
    RSP_TRY(path_join(from, run->out, METRICS_FILE));
    RSP_TRY(file_copy(to, from));
    return checkpoint_seal(folder, state->step, run->settings, run->source->fingerprint, run->data,
                           state->positions);
}

static rsp_status fill_checkpoint(const training *run, const training_state *state, const char *folder) {
    const sharded_model *m = &state->learner.model;
    const slices *s = &m->slices;
    RSP_TRY(save_model(s, m->values, run->description, folder, RSP_F32, state->step));
    RSP_TRY(save_moments(s, state->optimizer.first, folder, FIRST_MOMENTS_FILE, state->step));
    RSP_TRY(save_moments(s, state->optimizer.second, folder, SECOND_MOMENTS_FILE, state->step));
    return rsp_group_agree(s->group, rsp_group_rank(s->group) == 0 ? seal(run, state, folder) : RSP_OK);
}

rsp_status write_checkpoint(const training *run, const training_state *state) {
    const sharded_model *m = &state->learner.model;
    draft d = {.group = state->learner.group};
    bool leads = rsp_group_rank(d.group) == 0;
    RSP_TRY(check_values(&m->slices, m->values, RSP_F32, &(bool){0}));
    RSP_TRY(start_draft(&d, checkpoint_path(d.final, run->out, state->step)));
    RSP_TRY(finish_draft(&d, fill_checkpoint(run, state, d.folder)));
    if (leads) message_print("wrote %s", d.final);
    return RSP_OK;
}

rsp_status prune_checkpoints(const training *run, rsp_group *group, int64_t superseded) {
    rsp_status status = RSP_OK;
    if (rsp_group_rank(group) == 0 && superseded > 0) status = checkpoint_remove(run->out, superseded);
    if (rsp_group_rank(group) == 0 && run->routine.keep > 0 && status == RSP_OK)
        status = checkpoints_prune(run->out, run->routine.keep);
    return rsp_group_agree(group, status);
}

rsp_status read_checkpoint(const training *run, training_state *state) {
    const sharded_model *m = &state->learner.model;
    rsp_group *group = state->learner.group;
    const struct {
        const char *name;
        float *array;
    } files[] = {{WEIGHTS_FILE, m->values},
                 {FIRST_MOMENTS_FILE, state->optimizer.first},
                 {SECOND_MOMENTS_FILE, state->optimizer.second}};
    for (int64_t i = 0; i < RSP_COUNT(files); i++) {
        char path[PATH_MAX];
        RSP_TRY(rsp_group_agree(group, path_join(path, run->start->folder, files[i].name)));
        RSP_TRY(load_tensors(&m->slices, files[i].array, path));
    }
    state->step = run->start->step;
    RSP_TRY(rsp_group_agree(group, rsp_group_rank(group) == 0
                                       ? checkpoint_positions(run->start, run->data, state->positions)
                                       : RSP_OK));
    return rsp_broadcast(group, state->positions,
                         run->data->sources.count * (int64_t)sizeof *state->positions);
}

/* The model and its first gradients */

/* The last update is not followed by a loss that would show an overflow. Where only 16 bits are too few for a
 * weight, the training is worth more than the type. */
rsp_status write_model(const training *run, const training_state *state) {
    const sharded_model *m = &state->learner.model;
    draft d = {.group = state->learner.group};
    char peak[BYTES_TEXT];
    bool fits, leads = rsp_group_rank(d.group) == 0;
    RSP_TRY(check_values(&m->slices, m->values, run->save_type, &fits));
    if (leads && !fits)
        message_print("warning: some weights are too large for 16 bits, so the model is saved in fp32");
    rsp_status named = path_join(d.final, run->out, MODEL_FOLDER);
    if (named == RSP_OK && leads && run->resumes && path_is_folder(d.final)) d.updates = run->description;
    RSP_TRY(start_draft(&d, named == RSP_OK && leads && !run->resumes ? path_check_unused(d.final) : named));
    RSP_TRY(finish_draft(&d, save_model(&m->slices, m->values, run->description, d.folder,
                                        fits ? run->save_type : RSP_F32, state->step)));
    if (leads)
        message_print("wrote %s; this process held at most %s", d.final,
                      bytes_as_text((double)system_peak_bytes(), peak));
    return RSP_OK;
}

rsp_status convert_model(const training *run, training_state *state) {
    const sharded_model *m = &state->learner.model;
    draft d = {.group = state->learner.group};
    char path[PATH_MAX];
    state->step = run->optimizer.steps;
    RSP_TRY(rsp_group_agree(d.group, path_join(path, run->out, MODEL_FOLDER "/" WEIGHTS_FILE)));
    RSP_TRY(load_tensors(&m->slices, m->values, path));
    rsp_status named = path_join(path, run->out, "earlier-" MODEL_FOLDER);
    RSP_TRY(start_draft(&d, named == RSP_OK ? path_choose_unused(d.final, path) : named));
    RSP_TRY(finish_draft(
        &d, save_model(&m->slices, m->values, run->description, d.folder, RSP_F32, state->step)));
    if (rsp_group_rank(d.group) == 0)
        message_print("note: no checkpoint has the weights in fp32, so %s keeps them", d.final);
    return write_model(run, state);
}

rsp_status write_gradients(const training *run, const training_state *state) {
    const sharded_model *m = &state->learner.model;
    rsp_group *group = state->learner.group;
    RSP_TRY(rsp_group_agree(group,
                            rsp_group_rank(group) == 0 ? folder_make_parent(run->gradients_path) : RSP_OK));
    return save_tensors(&m->slices, m->gradients, run->gradients_path, RSP_F32, state->step);
}
