/* Between the decoder's head and the library's objective: this rank's arrays for the terms of one row. */
#ifndef APP_TRAIN_ROW_LOSS_H
#define APP_TRAIN_ROW_LOSS_H

#include <ringspan/objective.h>

#include "train/sharding.h"

typedef struct row_loss {
    const rsp_terms *terms;
    const piece *pieces;
    const rsp_objective *objective;
    /* By term, then by sample. All lie in `memory`. */
    float *logprobs, *entropy, *d_logprobs, *d_entropy, *others[POLICIES];
    float *advantages;
    rsp_loss_inputs inputs;
    RSP_LIST(float) memory;
} row_loss;

/* `loss` starts zeroed. */
rsp_status row_loss_prepare(row_loss *loss, const rsp_terms *own, const row *whole,
                            const row_content *content);
void row_loss_free(row_loss *loss);

/* After the decoder's forward pass: fills `logprobs` and `entropy`. */
rsp_status row_loss_predict(row_loss *loss, decoder *d, const shard *own);

/* Collective, after the decoder's forward pass: runs the rest, and adds the row's metrics to `sums`. */
rsp_status row_loss_learn(row_loss *loss, rsp_group *group, decoder *d, const shard *own,
                          const rsp_objective *objective, rsp_metrics *sums);

/* After row_loss_learn: the record of this rank's term with the largest gradient, and its size. Terms whose
 * own log-prob is not finite are the model's fault, and do not count. */
const document *row_loss_steepest(const row_loss *loss, double *slope);

#endif
