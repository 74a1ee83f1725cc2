/* Reading what `train` trains and evaluates on, and checking it against the objective. */
#ifndef APP_CLI_TRAIN_DATA_H
#define APP_CLI_TRAIN_DATA_H

#include "cli/inputs.h"

/* How many records have what a policy loss reads. */
typedef struct record_counts {
    int64_t with_advantage, with_logprobs[POLICIES];
} record_counts;

rsp_status read_training_data(const options *given, inputs *in, record_counts *counts);

/* Leaves `data` without sources if none is given. */
rsp_status read_evaluation_data(const options *given, const inputs *in, inventory *data);

/* What the run would do with the data, but its maker hardly meant. */
void warn_of_data(const options *given, const inputs *in, const record_counts *counts,
                  const inventory *evaluation);

#endif
