/* Declares how safetensors files are read and written: eight bytes of length, a JSON header, and the data. */
#ifndef APP_FORMATS_SAFETENSORS_H
#define APP_FORMATS_SAFETENSORS_H

#include <stdio.h>

#include "formats/json.h"

enum { TENSOR_MAX_DIMS = 8 };

typedef struct tensor_shape {
    int dims;
    int64_t sizes[TENSOR_MAX_DIMS];
} tensor_shape;

typedef struct stored_tensor {
    const char *name, *path;
    tensor_shape shape;
    bool readable; /* F32, F16 or BF16; old checkpoints also hold masks of other types */
    rsp_type type;
    const char *type_name; /* as the file spells it */
    int64_t elements;
    int descriptor;
    int64_t start, end; /* in bytes from the start of the file */
} stored_tensor;

/* It owns all that its tensors point to. */
typedef struct safetensors_file {
    RSP_LIST(stored_tensor) tensors; /* in the order of their bytes */
    char *path;
    FILE *stream;
    json *header;
} safetensors_file;

/* Checks the header against the file's size, and reads no tensor. Close `file`, also after a failure. */
rsp_status safetensors_open(const char *path, safetensors_file *file);
void safetensors_close(safetensors_file *file);

/* Reads elements [first, first + count) as fp32. Threads may call it at once. */
rsp_status safetensors_read(const stored_tensor *tensor, int64_t first, int64_t count, float *values);

/* The training step that is noted in a file that we wrote, or 0. */
int64_t safetensors_step(const safetensors_file *file);

typedef struct tensor_to_write {
    const char *name;
    tensor_shape shape;
    rsp_type type; /* in the file */
} tensor_to_write;

typedef struct safetensors_writer {
    const char *path;
    FILE *stream;
    struct placed_tensor *tensors;
    int64_t data_start, unsynced;
} safetensors_writer;

/* Starts a new file, and fails if it exists. A step above 0 is noted in it. The caller then writes every
 * tensor, in any parts and order, and calls safetensors_finish, also after a failure. That takes the status
 * so far, and either syncs the file or removes it. On a zeroed writer it does nothing. */
rsp_status safetensors_create(const char *path, const tensor_to_write *tensors, int64_t count, int64_t step,
                              safetensors_writer *writer);
rsp_status safetensors_put(safetensors_writer *writer, int64_t tensor, int64_t first, int64_t count,
                           const float *values);
rsp_status safetensors_finish(safetensors_writer *writer, rsp_status status);

#endif
