/* Declares the subcommands, and the inputs that they share. */
#ifndef APP_CLI_COMMANDS_H
#define APP_CLI_COMMANDS_H

#include "options/options.h"

/* A subcommand is a file of its own, and a row in main.c. */
rsp_status run_train(options *given);
rsp_status run_score(options *given);
rsp_status run_tokenize(options *given);
rsp_status run_plan(options *given);
rsp_status run_verify(options *given);

/* inputs.c: what `train`, `score` and `verify` start from. Each process has its own. */
typedef struct inputs {
    launch launch;
    device_settings device;
    source_model model;
    dataset data;
    packing_summary packed;
} inputs;

/* These three are collective: a launcher can give its ranks different flags, and their machines different
 * files. The last takes the status of reading the data. */
rsp_status inputs_launch(const options *given, unsigned subcommand, inputs *in);
rsp_status inputs_open_model(const options *given, unsigned subcommand, inputs *in);
rsp_status inputs_check_data(const inputs *in, const dataset *data, rsp_status status);

read_options inputs_for_reading(const options *given, const inputs *in);

engine_settings inputs_for_engine(const options *given, const inputs *in);
void inputs_describe(const inputs *in);
void inputs_free(inputs *in);

#endif
