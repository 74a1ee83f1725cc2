/* One safetensors file: eight bytes of length, a JSON header, and the tensors' bytes. */
#ifndef APP_IO_SAFETENSORS_H
#define APP_IO_SAFETENSORS_H

#include <stdio.h>

#include "base/memory.h"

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
    struct json_object *header;
} safetensors_file;

/* Checks the header against the file's size, and reads no tensor. Close `file`, also after a failure. */
rsp_status safetensors_open(const char *path, safetensors_file *file);
void safetensors_close(safetensors_file *file);

/* Reads elements [first, first + count) as fp32. Threads may call it at once. */
rsp_status safetensors_read(const stored_tensor *tensor, int64_t first, int64_t count, float *values);

typedef struct tensor_to_write {
    const char *name;
    tensor_shape shape;
    rsp_type type; /* in the file */
    const float *values;
} tensor_to_write;

/* Writes a new file; one that exists is an error. */
rsp_status safetensors_write(const char *path, const tensor_to_write *tensors, int64_t count);

#endif
