/* What `train` and `score` both start from. Each process has its own. */
#ifndef APP_CLI_INPUTS_H
#define APP_CLI_INPUTS_H

#include "cli/options.h"
#include "train/source_model.h"

typedef struct inputs {
    launch launch;
    source_model model;
    dataset data;
    row_source rows; /* of the first pass */
} inputs;

/* `how` needs nothing of the model. */
rsp_status inputs_read_data(inputs *in, const char *path, reading how);

/* Collective, with the status of reading: a launcher can give its ranks different flags, and their machines
 * different files. */
rsp_status inputs_agree(const options *given, const inputs *in, rsp_status status);

learner_settings inputs_learner(const options *given, const inputs *in);
void inputs_describe(const inputs *in);
void inputs_free(inputs *in);

#endif
