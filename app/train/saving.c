#include "train/saving.h"

#include <float.h>
#include <math.h>

#include "io/file.h"
#include "io/model_files.h"
#include "io/model_folder.h"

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

rsp_status save_tensors(const slices *s, float *array, const char *path, int type, int64_t step) {
    safetensors_writer writer = {0};
    bool leads = rsp_group_rank(s->group) == 0;
    rsp_status status =
        rsp_group_agree(s->group, leads ? start_file(s->all, path, type, step, &writer) : RSP_OK);
    if (status != RSP_OK) return safetensors_finish(&writer, status);
    status = slices_collect(s, array, write_part, &writer);
    return rsp_group_agree(s->group, safetensors_finish(&writer, status));
}

rsp_status save_model(const slices *s, float *values, const model_description *description,
                      const char *folder, int type, int64_t step) {
    char path[PATH_MAX] = "";
    rsp_status status = path_join(path, folder, WEIGHTS_FILE);
    if (status == RSP_OK && rsp_group_rank(s->group) == 0)
        status = description_write(description, folder, type_of(s->all->tensors.items, type));
    RSP_TRY(rsp_group_agree(s->group, status));
    return save_tensors(s, values, path, type, step);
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

rsp_status check_values(const slices *s, float *values, int type, bool *fits) {
    range_check check = {s->all, type, 0};
    rsp_status status = slices_visit(s, values, check_part, &check);
    RSP_TRY(rsp_group_agree(s->group, status));
    RSP_TRY(rsp_all_reduce(s->group, &check.overflows, 1));
    *fits = check.overflows == 0;
    return RSP_OK;
}

/* Reading */

typedef struct loading {
    const parameters *all;
    const char *path;
    weights *stored;
} loading;

static rsp_status read_part(void *context, int64_t index, rsp_range part, float *values) {
    const loading *from = context;
    const named_tensor *tensor = &from->all->tensors.items[index];
    const stored_tensor *found = weights_find(from->stored, tensor->name);
    if (!found || found->elements != tensor->count)
        return RSP_FAIL(RSP_INVALID, "%s lacks %s in this model's shape", from->path, tensor->name);
    return safetensors_read(found, part.start, rsp_length(part), values);
}

rsp_status load_tensors(const slices *s, float *array, const char *path) {
    loading from = {s->all, path, NULL};
    rsp_status status = rsp_group_agree(
        s->group, rsp_group_rank(s->group) == 0 ? weights_open_file(path, &from.stored) : RSP_OK);
    if (status == RSP_OK) status = slices_distribute(s, array, read_part, &from);
    weights_close(from.stored);
    return status;
}
