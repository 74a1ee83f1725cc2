/* ringspan score: the forward pass alone, once over the data and in its order. */
#include "cli/inputs.h"
#include "io/draft.h"
#include "score/scoring.h"

/* Short documents are packed into rows of so many tokens, or of the longest one's. */
enum { USUAL_ROW_TOKENS = 4096 };

static rsp_status check_record(void *context, const document *record) {
    (void)context;
    return record->prompt > 0
               ? RSP_OK
               : DOCUMENT_FAIL(record, "--add needs rollouts, which have prompt_ids and response_ids");
}

static rsp_status read_data(const options *given, inputs *in) {
    corpus *data;
    reading how = inputs_reading(given, in);
    how.rollouts_first = how.reads_unwanted = true, how.replacing = (unsigned)given->add;
    RSP_TRY(corpus_open(&given->data, 1, how, &data));
    in->data.packing = (packing){.seq_len = given->packing.seq_len,
                                 .rows_per_step = 1,
                                 .copy_prompts = given->packing.copy_prompts || given->plan.exact};
    RSP_TRY(inventory_for_scoring(&in->data, data, USUAL_ROW_TOKENS));
    if (given->add) RSP_TRY(corpus_visit(data, check_record, NULL));
    RSP_TRY(source_model_check_length(&in->model, in->data.longest_piece, "--seq-len"));
    return packing_summarize(&in->data, &in->packed);
}

static rsp_status score_into_file(const launch *l, scoring *run) {
    draft_file draft = {0};
    RSP_TRY(rsp_group_agree(l->group, l->leads ? draft_start(run->path, &draft) : RSP_OK));
    run->stream = draft.stream;
    rsp_status status = launch_run(l, score_rank, run);
    return rsp_group_agree(l->group, l->leads ? draft_finish(&draft, status) : status);
}

static rsp_status score(const options *given, inputs *in) {
    const launch *l = &in->launch;
    char resolved[PATH_MAX];
    RSP_TRY(inputs_launch(given, SCORE, in));
    RSP_TRY(
        rsp_group_agree(l->group, l->leads && given->out ? path_check_new(given->out, resolved) : RSP_OK));
    RSP_TRY(inputs_open_model(given, SCORE, in));
    RSP_TRY(inputs_agree_on_data(in, &in->data, read_data(given, in)));

    scoring run = {inputs_learner(given, in),
                   &in->data,
                   in->packed.rows,
                   stdout,
                   given->out ? given->out : "standard output",
                   (unsigned)given->add};
    run.learner.rows.keep = KEEP_NOTHING, run.learner.rows.ignores_labels = true;
    RSP_TRY(rsp_group_agree(l->group, learner_check(&run.learner, l->cp)));
    memory_plan memory = {&run.learner, NULL, RECOMPUTE_OFF, .most_bytes = given->max_memory};
    memory_plan_make(&memory, l);
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l)));
    if (l->leads) inputs_describe(in);
    return given->out ? score_into_file(l, &run) : launch_run(l, score_rank, &run);
}

rsp_status run_score(options *given) {
    inputs in = {0};
    rsp_status status = score(given, &in);
    inputs_free(&in);
    return status;
}
