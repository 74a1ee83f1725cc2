/* Declares the runner, which holds all that a rank needs to take its shard of one row through the model. */
#ifndef APP_ENGINE_RUNNER_H
#define APP_ENGINE_RUNNER_H

#include "engine/row_loss.h"
#include "engine/sharder.h"

typedef struct runner_settings {
    splitting splitting;
    int64_t most_row_tokens, attention_bytes;
    activation_plan activations;
    double temperature;
    bool ignores_labels; /* the targets are the ids */
} runner_settings;

typedef struct row_runner {
    runner_settings settings;
    row_content content;
    sharder sharder;
    shard own;
    decoder decoder;
    row_loss loss;
} row_runner;

/* Rows are split over the replica of the model's device. Free `r`, also after a failure. */
rsp_status runner_init(row_runner *r, const runner_settings *settings, const model_config *config,
                       sharded_model *model);
void runner_free(row_runner *r);

/* Fetches and shards a row. It is not collective, so the ranks must agree on its status afterwards. */
rsp_status runner_prepare(row_runner *r, const row *whole);

/* By term, on the host, and valid until the next row. */
typedef struct predictions {
    int64_t count;
    const float *logprobs, *entropy;
} predictions;

/* Collective. Runs the forward pass, and waits for it. */
rsp_status runner_predict(row_runner *r, predictions *made);

/* Collective. Runs forward and backward, and adds to the totals as row_loss_backward does. */
rsp_status runner_train(row_runner *r, const rsp_objective *objective, int64_t first_sample,
                        step_totals *totals);

#endif
