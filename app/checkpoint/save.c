/* Saves and loads the sharded state. Tensors pass through rank 0 a chunk at a time, so no rank holds a whole
 * one, and only rank 0 touches the disk. A folder is filled under a temporary name and then renamed. */
#include "checkpoint/save.h"

#include <float.h>
#include <math.h>

#include "engine/shards.h"
#include "formats/model_folder.h"
#include "os/atomic.h"
#include "os/file.h"
#include "os/message.h"
#include "os/resources.h"

enum { AS_STORED = -1 };

static rsp_type type_of(const named_tensor *tensor, int type) {
    return type == AS_STORED ? tensor->stored_type : (rsp_type)type;
}

/* Writing */

static rsp_status start_file(const parameters *all, const char *path, int type, int64_t step,
                             safetensors_writer *writer) {
    tensor_to_write *tensors;
    RSP_TRY(RSP_NEW(tensors, all->tensors.count));
    for (int64_t i = 0; i < all->tensors.count; i++) {
        const named_tensor *tensor = &all->tensors.items[i];
        tensors[i] = (tensor_to_write){tensor->name, tensor->shape, type_of(tensor, type)};
    }
    rsp_status status = safetensors_create(path, tensors, all->tensors.count, step, writer);
    free(tensors);
    return status;
}

static rsp_status write_part(void *writer, int64_t tensor, rsp_range part, float *values) {
    return safetensors_put(writer, tensor, part.start, rsp_length(part), values);
}

/* Writes a new file in a type or AS_STORED, and notes the step in it. */
static rsp_status save_tensors(const sharded_model *m, float *array, const char *path, int type,
                               int64_t step) {
    safetensors_writer writer = {0};
    rsp_status status = ON_ROOT(m->group, start_file(m->all, path, type, step, &writer));
    if (status != RSP_OK) return safetensors_finish(&writer, status);
    status = shards_gather(m, array, write_part, &writer);
    return rsp_group_agree(m->group, safetensors_finish(&writer, status));
}

/* Fills a folder that exists with what from_pretrained needs. */
static rsp_status save_model(const run_folder *run, const training_state *state, const char *folder,
                             int type) {
    const sharded_model *m = &state->engine.model;
    RSP_TRY(
        ON_ROOT(m->group, side_files_write(&run->side_files, folder, type_of(m->all->tensors.items, type))));
    return save_tensors(m, m->values, PATH_IN(folder, WEIGHTS_FILE), type, state->step);
}

/* Checking */

typedef struct range_check {
    const parameters *all;
    int type;
    double overflows;
} range_check;

static rsp_status check_part(void *context, int64_t index, rsp_range part, float *values) {
    range_check *check = context;
    const named_tensor *tensor = &check->all->tensors.items[index];
    rsp_type type = type_of(tensor, check->type);
    float largest = type == RSP_F16 ? 65504 : type == RSP_BF16 ? 3.38e38F : FLT_MAX;
    for (const float *value = values; value < values + rsp_length(part); value++) {
        if (fabsf(*value) <= largest) continue;
        if (!isfinite(*value))
            return RSP_FAIL(RSP_SYSTEM,
                            "%s is not finite after the last step, so nothing is saved (try a lower --lr)",
                            tensor->name);
        check->overflows = 1;
    }
    return RSP_OK;
}

/* Fails if a weight is not finite. `*fits` tells whether all of them fit their type. */
static rsp_status check_values(const sharded_model *m, int type, bool *fits) {
    range_check check = {m->all, type, 0};
    RSP_TRY(rsp_group_agree(m->group, shards_read(m, m->values, check_part, &check)));
    RSP_TRY(rsp_all_reduce(m->group, &check.overflows, 1));
    *fits = check.overflows == 0;
    return RSP_OK;
}

/* Reading */

typedef struct loading {
    const parameters *all;
    const char *path;
    weights stored;
} loading;

static rsp_status read_part(void *context, int64_t index, rsp_range part, float *values) {
    const loading *from = context;
    const named_tensor *tensor = &from->all->tensors.items[index];
    const stored_tensor *found = weights_find(&from->stored, tensor->name);
    if (!found || found->elements != tensor->count)
        return RSP_FAIL(RSP_INVALID, "%s lacks %s in this model's shape", from->path, tensor->name);
    return safetensors_read(found, part.start, rsp_length(part), values);
}

static rsp_status load_tensors(const sharded_model *m, float *array, const char *path) {
    loading from = {m->all, .path = path};
    rsp_status status = ON_ROOT(m->group, weights_open_file(path, &from.stored));
    if (status == RSP_OK) status = shards_scatter(m, array, read_part, &from);
    weights_close(&from.stored);
    return status;
}

/* Folders */

static rsp_status make_temporary(char temporary[PATH_MAX], const char *final) {
    RSP_TRY(path_temporary(temporary, final));
    return folder_make(temporary);
}

/* Gives the folder its final name, or removes it. `status` is the same on all ranks. */
static rsp_status finish_folder(rsp_group *group, const char *temporary, const char *final,
                                rsp_status status) {
    if (status == RSP_OK) return ON_ROOT(group, path_replace(final, temporary));
    if (is_root(group)) path_remove(temporary);
    return status;
}

/* Checkpoints */

static rsp_status fill_checkpoint(const run_folder *run, const training_state *state, const char *folder) {
    const sharded_model *m = &state->engine.model;
    RSP_TRY(save_model(run, state, folder, RSP_F32));
    RSP_TRY(
        save_tensors(m, state->optimizer.first, PATH_IN(folder, FIRST_MOMENTS_FILE), RSP_F32, state->step));
    RSP_TRY(
        save_tensors(m, state->optimizer.second, PATH_IN(folder, SECOND_MOMENTS_FILE), RSP_F32, state->step));
    RSP_TRY(
        ON_ROOT(m->group, file_copy(PATH_IN(folder, METRICS_FILE), PATH_IN(run->given->out, METRICS_FILE))));
    return ON_ROOT(m->group, checkpoint_seal(folder, state->step, run->settings, run->model->fingerprint,
                                             run->data, state->positions));
}

rsp_status write_checkpoint(const run_folder *run, const training_state *state) {
    rsp_group *group = state->engine.group;
    char final[PATH_MAX] = "", temporary[PATH_MAX] = "";
    RSP_TRY(check_values(&state->engine.model, RSP_F32, &(bool){0}));
    RSP_TRY(ON_ROOT(group, checkpoint_path(final, run->given->out, state->step)));
    RSP_TRY(ON_ROOT(group, make_temporary(temporary, final)));
    RSP_TRY(finish_folder(group, temporary, final, fill_checkpoint(run, state, temporary)));
    if (is_root(group)) message_print("wrote %s", final);
    return RSP_OK;
}

rsp_status read_checkpoint(const run_folder *run, training_state *state) {
    const sharded_model *m = &state->engine.model;
    RSP_TRY(load_tensors(m, m->values, PATH_IN(run->start.folder, WEIGHTS_FILE)));
    RSP_TRY(load_tensors(m, state->optimizer.first, PATH_IN(run->start.folder, FIRST_MOMENTS_FILE)));
    RSP_TRY(load_tensors(m, state->optimizer.second, PATH_IN(run->start.folder, SECOND_MOMENTS_FILE)));
    state->step = run->start.step;
    RSP_TRY(ON_ROOT(m->group, checkpoint_positions(&run->start, run->data, state->positions)));
    return rsp_broadcast(m->group, state->positions,
                         run->data->sources.count * (int64_t)sizeof *state->positions);
}

/* The model and its first gradients */

/* No loss follows the last update that would show an overflow, so the weights are checked. If one does not
 * fit 16 bits, the model is saved in fp32 rather than lost. The files of an earlier model are replaced one by
 * one. */
rsp_status write_model(const run_folder *run, const training_state *state) {
    rsp_group *group = state->engine.group;
    const char *final = PATH_IN(run->given->out, MODEL_FOLDER);
    char temporary[PATH_MAX] = "";
    int type = run->given->save_type - 1;
    bool fits, updates = is_root(group) && run->given->resume && path_is_folder(final);
    RSP_TRY(check_values(&state->engine.model, type, &fits));
    if (is_root(group) && !fits)
        message_print("warning: some weights are too large for 16 bits, so the model is saved in fp32");
    if (!run->given->resume) RSP_TRY(ON_ROOT(group, path_check_unused(final)));
    RSP_TRY(ON_ROOT(group, make_temporary(temporary, updates ? PATH_IN(final, MODEL_FOLDER) : final)));
    rsp_status status = save_model(run, state, temporary, fits ? type : RSP_F32);
    if (status == RSP_OK)
        status = ON_ROOT(group, updates ? side_files_update(&run->side_files, final, temporary)
                                        : path_replace(final, temporary));
    if (is_root(group)) path_remove(temporary);
    if (is_root(group) && status == RSP_OK)
        message_print("wrote %s; this process held at most %s", final, SHOW_BYTES(system_peak_bytes()));
    return status;
}

rsp_status convert_model(const run_folder *run, training_state *state) {
    const sharded_model *m = &state->engine.model;
    char final[PATH_MAX] = "", temporary[PATH_MAX] = "";
    state->step = run->given->optimizer.steps;
    RSP_TRY(load_tensors(m, m->values, PATH_IN(run->given->out, MODEL_FOLDER "/" WEIGHTS_FILE)));
    RSP_TRY(ON_ROOT(m->group, path_choose_unused(final, PATH_IN(run->given->out, "earlier-" MODEL_FOLDER))));
    RSP_TRY(ON_ROOT(m->group, make_temporary(temporary, final)));
    RSP_TRY(finish_folder(m->group, temporary, final, save_model(run, state, temporary, RSP_F32)));
    if (is_root(m->group))
        message_print("note: no checkpoint has the weights in fp32, so %s keeps them", final);
    return write_model(run, state);
}

rsp_status write_gradients(const run_folder *run, const training_state *state) {
    const sharded_model *m = &state->engine.model;
    RSP_TRY(ON_ROOT(m->group, folder_make_parent(run->gradients)));
    return save_tensors(m, m->gradients, run->gradients, RSP_F32, state->step);
}
