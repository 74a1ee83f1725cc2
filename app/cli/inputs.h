/* What `train`, `score` and `verify` start from. Each process has its own. */
#ifndef APP_CLI_INPUTS_H
#define APP_CLI_INPUTS_H

#include "cli/options.h"

typedef struct inputs {
    launch launch;
    source_model model;
    inventory data;
    packing_summary packed;
} inputs;

/* These three are collective: a launcher can give its ranks different flags, and their machines different
 * files. The last takes the status of reading the data. */
rsp_status inputs_launch(const options *given, unsigned subcommand, inputs *in);
rsp_status inputs_open_model(const options *given, unsigned subcommand, inputs *in);
rsp_status inputs_agree_on_data(const inputs *in, const inventory *data, rsp_status status);

reading inputs_reading(const options *given, const inputs *in);

learner_settings inputs_learner(const options *given, const inputs *in);
void inputs_describe(const inputs *in);
void inputs_free(inputs *in);

#endif
