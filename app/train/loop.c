#include "train/loop.h"

#include <float.h>
#include <math.h>

#include "base/clock.h"
#include "io/file.h"
#include "io/message.h"
#include "io/system_memory.h"
#include "train/log.h"

typedef struct rank_state {
    const training *run;
    rsp_group *group;
    bool leads; /* only rank 0 writes */
    learner learner;
    optimizer optimizer;
    row_source rows;
    run_log log;
    timeline phases;
} rank_state;

static rsp_status write_gradients(const parameters *all, const char *path) {
    tensor_to_write *tensors;
    RSP_TRY(folder_make_parent(path));
    RSP_TRY(parameters_to_write(all, true, RSP_F32, &tensors));
    rsp_status status = safetensors_write(path, tensors, all->tensors.count);
    free(tensors);
    return status;
}

/* The last update is not followed by a loss that would show an overflow. Where only 16 bits are too few for a
 * weight, the training is worth more than the type. */
static rsp_status check_range(const parameters *all, tensor_to_write *tensors) {
    bool overflows = false;
    for (int64_t i = 0; i < all->tensors.count; i++) {
        float largest = tensors[i].type == RSP_F16 ? 65504 : tensors[i].type == RSP_BF16 ? 3.38e38F : FLT_MAX;
        for (const float *value = tensors[i].values; value < tensors[i].values + all->tensors.items[i].count;
             value++) {
            if (fabsf(*value) <= largest) continue;
            if (!isfinite(*value))
                return RSP_FAIL(
                    RSP_SYSTEM,
                    "%s is not finite after the last step, so no model is written (try a lower --lr)",
                    tensors[i].name);
            overflows = true;
        }
    }
    if (overflows)
        message_print("warning: some weights are too large for 16 bits, so the model is saved in fp32");
    for (int64_t i = 0; overflows && i < all->tensors.count; i++) tensors[i].type = RSP_F32;
    return RSP_OK;
}

static rsp_status write_model(const parameters *all, const training *run) {
    char folder[PATH_MAX], peak[BYTES_TEXT];
    tensor_to_write *tensors;
    RSP_TRY(path_join(folder, run->out, MODEL_FOLDER));
    RSP_TRY(parameters_to_write(all, false, run->save_type, &tensors));
    rsp_status status = check_range(all, tensors);
    if (status == RSP_OK)
        status = model_folder_write(folder, run->source_folder, tensors[0].type, tensors, all->tensors.count);
    if (status == RSP_OK)
        message_print("wrote %s; this process held at most %s", folder,
                      bytes_as_text((double)system_peak_bytes(), peak));
    free(tensors);
    return status;
}

static rsp_status take_step(rank_state *r, int64_t step) {
    const training *run = r->run;
    double start = rsp_seconds();
    r->group->seconds_waited = 0;
    int64_t count;
    const row *rows = rows_next_step(&r->rows, &count);
    step_result result;
    RSP_TRY(learner_step(&r->learner, run->data, rows, count, &result));
    if (!isfinite(result.metrics.loss) || !isfinite(result.gradient_norm))
        return RSP_FAIL(RSP_SYSTEM,
                        "step %" PRId64 " has loss %g and gradient norm %g; stopped before the update (%s)",
                        step, result.metrics.loss, result.gradient_norm,
                        step > 1 ? "try a lower --lr"
                        : run->learner.objective.kind == RSP_OBJECTIVE_LM
                            ? "are the model's weights finite?"
                            : "are the model's weights finite, and the rollouts' log-probs near its own?");
    if (step == 1 && run->gradients_path) {
        RSP_TRY(learner_share(&r->learner, true));
        RSP_TRY(rsp_group_agree(
            r->group, r->leads ? write_gradients(&r->learner.parameters, run->gradients_path) : RSP_OK));
    }
    timeline_mark(&r->phases, "update", -1);
    RSP_TRY(optimizer_update(&r->optimizer, &r->learner, step, result.gradient_norm));

    double seconds = rsp_seconds() - start, waiting = r->group->seconds_waited / seconds / r->group->degree;
    RSP_TRY(timeline_flush(&r->phases));
    RSP_TRY(rsp_sum_over_ranks(r->group, &waiting));
    double rate = optimizer_rate(&run->optimizer, step);
    return rsp_group_agree(r->group,
                           r->leads ? log_step(&r->log, step, &result, rate, seconds, waiting) : RSP_OK);
}

static rsp_status train(rank_state *r) {
    const training *run = r->run;
    RSP_TRY(learner_init(&r->learner, r->group, &run->learner, &r->phases));
    RSP_TRY(rsp_group_agree(r->group, optimizer_init(&r->optimizer, &run->optimizer, &r->learner)));
    RSP_TRY(rsp_group_agree(r->group, rows_init(&r->rows, run->data, run->packing)));
    RSP_TRY(rsp_group_agree(r->group, r->leads ? log_open(&r->log, run->out, run->optimizer.steps,
                                                          &run->learner.objective, run->data)
                                               : RSP_OK));
    RSP_TRY(timeline_open(&r->phases, r->group, run->trace_path));
    for (int64_t step = 1; step <= run->optimizer.steps; step++) RSP_TRY(take_step(r, step));
    return rsp_group_agree(r->group, r->leads ? write_model(&r->learner.parameters, run) : RSP_OK);
}

rsp_status train_rank(rsp_group *group, void *context) {
    rank_state r = {.run = context, .group = group, .leads = group->rank == 0};
    rsp_status status = train(&r);
    timeline_close(&r.phases);
    log_close(&r.log);
    rows_free(&r.rows);
    optimizer_free(&r.optimizer);
    learner_free(&r.learner);
    return status;
}
