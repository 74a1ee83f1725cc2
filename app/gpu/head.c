/* Runs the output head on a chunk of targets at a time, so that the logits of no more than that exist. */
#include "gpu/gpu.h"
#include "gpu/kernels.h"

rsp_status gpu_reserve_head(device *d, int64_t hidden, int64_t vocabulary, int64_t targets) {
    gpu_device *gpu = gpu_of(d);
    int64_t rows = gpu_head_rows(hidden, vocabulary, targets);
    if (rows <= gpu->chunk_rows) return RSP_OK;
    d->release(d, gpu->chunk);
    gpu->chunk_rows = 0;
    RSP_TRY(d->allocate(d, rows * gpu_head_row_bytes(hidden, vocabulary), (void **)&gpu->chunk));
    gpu->chunk_rows = rows;
    return RSP_OK;
}

/* Every row is aligned, whatever the vocabulary. */
static matrix take(char **from, rsp_type type, int64_t rows, int64_t width) {
    matrix taken = {*from, rows, width, rsp_round_up(width, GPU_ALIGNMENT), type, false};
    *from += matrix_bytes(taken);
    return taken;
}

static float *from_term(const float *values, int64_t start) {
    return values ? (float *)values + start : NULL;
}

static void run_chunk(device *d, const head_work *w, const rsp_fused_loss *loss, int64_t start,
                      int64_t rows) {
    char *memory = gpu_of(d)->chunk;
    matrix states = take(&memory, d->type, rows, w->weight.width);
    matrix logits = take(&memory, RSP_F32, rows, w->weight.rows),
           d_logits = take(&memory, d->type, rows, w->weight.rows);
    int64_t *targets = (int64_t *)memory;
    const softmax_work softmax = {logits,
                                  d_logits,
                                  (float)(1 / w->temperature),
                                  targets,
                                  targets + rows,
                                  from_term(loss->logprobs, start),
                                  from_term(loss->entropy, start),
                                  from_term(loss->d_logprobs, start),
                                  from_term(loss->d_entropy, start)};
    d->write(d, targets, w->targets + start, rows * (int64_t)sizeof *targets);
    d->take_rows(d, states, NO_MATRIX, w->states, w->rows + start);
    d->gemm(d, logits, states, transposed(w->weight), NO_MATRIX, NULL);
    gpu_softmax_forward(d, softmax);
    if (!w->d_weight.data) return;
    if (loss->callback) loss->callback(loss->context, start, start + rows);
    gpu_softmax_backward(d, softmax);
    d->gemm(d, w->d_weight, transposed(d_logits), states, w->d_weight, NULL);
    d->gemm(d, states, d_logits, w->weight, NO_MATRIX, NULL);
    d->add_rows(d, w->d_states, states, w->rows + start, -1);
}

rsp_status gpu_head(device *d, const head_work *work, const rsp_fused_loss *loss) {
    int64_t most = gpu_of(d)->chunk_rows;
    for (int64_t start = 0; start < work->count; start += most) {
        run_chunk(d, work, loss, start, rsp_min(work->count - start, most));
        queue_mark(queue_of(d)); /* for the monitor */
    }
    return queue_failure(queue_of(d));
}
