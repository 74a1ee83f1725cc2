/* --rope-theta and --rope-scaling. They edit the config's JSON, so what is trained is what is saved. */
#ifndef APP_MODEL_ROPE_CHANGE_H
#define APP_MODEL_ROPE_CHANGE_H

#include "io/json.h"
#include "model/config.h"

typedef struct rope_change {
    double theta;            /* 0 keeps the model's */
    const char *scaling;     /* "none", "KIND:FACTOR" or a JSON object; NULL keeps the model's */
    bool counts_from_scaled; /* takes a linearly scaled model's length for its first, as conventions 1 do */
} rope_change;

/* `config` was read from `root`, and is read again. With any change, the model's length becomes at least
 * `positions`. */
rsp_status rope_change_apply(rope_change change, int64_t positions, json *root, model_config *config);

/* Raises the length in `root` alone, and leaves the frequencies as they are. */
rsp_status rope_lengthen(int64_t positions, json *root, const model_config *config);

#endif
