/* Declares this rank's arrays for the loss terms of one row, which connect the decoder's head to the
 * library's objective. */
#ifndef APP_ENGINE_ROW_LOSS_H
#define APP_ENGINE_ROW_LOSS_H

#include "engine/decoder.h"
#include "packing/rows.h"

/* It starts zeroed but for its device. */
typedef struct row_loss {
    device *device;
    const rsp_objective *objective;
    /* On the device, by term, and then by sample. All of them lie in `memory`. A policy that a record lacks
     * is NaN until the current one has filled it in. */
    float *logprobs, *entropy, *d_logprobs, *d_entropy, *others[POLICIES];
    float *advantages;
    rsp_loss_inputs inputs;
    void *memory;
    int64_t capacity;        /* in floats */
    RSP_LIST(float) on_host; /* for what is written and read */
} row_loss;

/* The arrays by term, and room for as many samples. */
enum { ROW_LOSS_FLOATS = 4 + POLICIES + 1 };

/* A row needs more only if a rank has more terms or the row more samples than this. */
rsp_status row_loss_reserve(row_loss *loss, int64_t terms);
void row_loss_free(row_loss *loss);

rsp_status row_loss_prepare(row_loss *loss, const rsp_terms *own, const row *whole,
                            const row_content *content);

/* Runs the head under the objective, and then the backward pass. The row's samples count from `first_sample`
 * in the totals, which lie on the device. */
rsp_status row_loss_backward(row_loss *loss, decoder *d, const shard *own, const rsp_objective *objective,
                             int64_t first_sample, step_totals *totals);

/* Collective. After decoder_predict, gives the log-probs and then the entropy of so many terms on the host.
 */
rsp_status row_loss_read(row_loss *loss, int64_t terms, const float **values);

#endif
