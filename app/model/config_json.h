/* Declares how config.json is read, and how the flags for RoPE change it. */
#ifndef APP_MODEL_CONFIG_JSON_H
#define APP_MODEL_CONFIG_JSON_H

#include "formats/json.h"
#include "model/config.h"

/* A setting that would change the mathematics, and that the decoder lacks, is refused by name. `path` is for
 * messages. */
rsp_status config_read(json *root, const char *path, model_config *config);

/* Lists on standard error the settings that transformers' class does not read either. */
void config_print_unused(json *root, const char *path, const model_config *config);

/* Reads only the shape of the attention heads, which works for any architecture. */
rsp_status config_read_shape(const char *folder, rsp_shape *shape);

/* Two configs that compute the same function have the same hash. */
uint64_t config_hash(const model_config *config);

/* rope_change.c */

typedef struct rope_change {
    double theta;            /* 0 keeps the model's */
    const char *scaling;     /* "none", "KIND:FACTOR" or a JSON object; NULL keeps the model's */
    bool counts_from_scaled; /* conventions 1 scale from a linearly scaled model's current length */
} rope_change;

/* `config` was read from `root`, and is read again. With any change, the model's length becomes at least
 * `positions`. */
rsp_status rope_change_apply(rope_change change, int64_t positions, json *root, model_config *config);

/* Raises the length in `root` alone, and leaves the frequencies as they are. */
rsp_status rope_lengthen(int64_t positions, json *root, const model_config *config);

#endif
