/* Declares the runner, which holds all that a rank needs to take its shard of one row through the model. */
#ifndef APP_ENGINE_RUNNER_H
#define APP_ENGINE_RUNNER_H

#include <ringspan/objective.h>

#include "engine/sharder.h"

/* This rank's arrays for the loss terms of one row, which connect the decoder's head to the library's
 * objective. */
typedef struct row_loss {
    const rsp_terms *terms;
    const sample *samples;
    const rsp_objective *objective;
    /* These are indexed by term, and then by sample. All of them lie in `memory`. */
    float *logprobs, *entropy, *d_logprobs, *d_entropy, *others[POLICIES];
    float *advantages;
    rsp_loss_inputs inputs;
    RSP_LIST(float) memory;
} row_loss;

typedef struct runner_settings {
    splitting splitting;
    int64_t most_row_tokens, attention_bytes;
    keep_mode keep;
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

/* Fetches and shards a row. It is not collective, so the ranks must agree on its status afterwards. */
rsp_status runner_prepare(row_runner *r, const row *whole);

/* Collective. Runs the forward pass, and fills the loss's `logprobs` and `entropy`. */
rsp_status runner_predict(row_runner *r);

/* Collective. Runs forward and backward, and adds the row's metrics to `sums`. */
rsp_status runner_train(row_runner *r, const rsp_objective *objective, rsp_metrics *sums);

/* After runner_train, returns the record of this rank's loss term with the largest gradient, and that
 * gradient's size. Terms whose own log-prob is not finite are the model's fault, and do not count. */
const document *row_loss_worst_record(const row_loss *loss, double *largest_gradient);

#endif
