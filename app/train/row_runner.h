/* All that a rank needs to take its shard of one row through the model. */
#ifndef APP_TRAIN_ROW_RUNNER_H
#define APP_TRAIN_ROW_RUNNER_H

#include "train/row_loss.h"

typedef struct runner_settings {
    splitting splitting;
    int64_t most_row_tokens, attention_bytes;
    keeping keep;
    double temperature;
    bool ignores_labels; /* the targets are the ids */
} runner_settings;

typedef struct row_runner {
    runner_settings settings;
    rsp_group *group; /* of the replica */
    row_content content;
    sharder sharder;
    shard own;
    decoder decoder;
    row_loss loss;
} row_runner;

/* Rows are split over attention's group. Free `r`, also after a failure. */
rsp_status runner_init(row_runner *r, const runner_settings *settings, const model_config *config,
                       sharded_model *model, rsp_group *group, rsp_attention *attention);
void runner_free(row_runner *r);

/* Fetches and cuts a row. Not collective: the ranks agree on its status before the decoder runs on `own`. */
rsp_status runner_prepare(row_runner *r, const row *whole);

/* Turns on the config's dropout for the row that has been prepared. */
void runner_drop(row_runner *r, uint64_t seed);

/* Collective. Runs the forward pass, and fills the loss's `logprobs` and `entropy`. */
rsp_status runner_predict(row_runner *r);

/* Collective. Runs both passes, and adds the row's metrics to `sums`. */
rsp_status runner_learn(row_runner *r, const rsp_objective *objective, rsp_metrics *sums);

#endif
