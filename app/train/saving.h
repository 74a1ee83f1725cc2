/* Sharded arrays as safetensors files. They pass through rank 0 a chunk at a time, so no rank holds a whole
 * one, and only rank 0 touches the disk. All calls are collective. */
#ifndef APP_TRAIN_SAVING_H
#define APP_TRAIN_SAVING_H

#include "io/model_description.h"
#include "model/slices.h"

enum { AS_STORED = -1 };

/* A new file, in a type or AS_STORED. It notes the step. */
rsp_status save_tensors(const slices *s, float *array, const char *path, int type, int64_t step);
rsp_status load_tensors(const slices *s, float *array, const char *path);

/* Fails if a value is not finite. `*fits` tells whether all fit their type. */
rsp_status check_values(const slices *s, float *values, int type, bool *fits);

/* Fills a folder that exists with what from_pretrained needs. */
rsp_status save_model(const slices *s, float *values, const model_description *description,
                      const char *folder, int type, int64_t step);

#endif
