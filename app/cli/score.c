/* ringspan score: the forward pass alone, once over the data and in its order. */
#include "cli/inputs.h"
#include "io/file.h"
#include "io/hub.h"
#include "score/scoring.h"

/* Short documents are packed into rows of so many tokens, or of the longest one's. */
enum { USUAL_ROW_TOKENS = 4096 };

static rsp_status read_rows(const options *given, inputs *in) {
    RSP_TRY(inputs_read_data(in, given->data,
                             (reading){.rollouts_first = true, .replacing = (unsigned)given->add}));
    int64_t longest = USUAL_ROW_TOKENS;
    for (int64_t i = 0; i < in->data.documents.count; i++) {
        const document *record = &in->data.documents.items[i];
        if (given->add && record->prompt == 0)
            return DOCUMENT_FAIL(record, "--add needs rollouts, which have prompt_ids and response_ids");
        longest = rsp_max(longest, record->length);
    }
    return rows_init(&in->rows, &in->data,
                     (packing){.seq_len = given->packing.seq_len ? given->packing.seq_len : longest,
                               .in_order = true,
                               .copy_prompts = given->packing.copy_prompts || given->plan.exact,
                               .for_scoring = true});
}

/* The file gets its name once it is whole. */
static rsp_status score_into_file(const launch *l, scoring *run) {
    char unfinished[PATH_MAX];
    rsp_status status = RSP_OK;
    run->stream = NULL;
    if (l->leads) status = folder_make_parent(run->path);
    if (l->leads && status == RSP_OK) status = path_private(unfinished, run->path);
    if (l->leads && status == RSP_OK) status = file_create(unfinished, &run->stream);
    RSP_TRY(rsp_group_agree(l->group, status));
    status = launch_run(l, score_rank, run);
    if (l->leads && status == RSP_OK) status = path_check_unused(run->path);
    if (l->leads) status = file_finish(run->stream, unfinished, status);
    if (l->leads && status == RSP_OK) status = file_rename(run->path, unfinished);
    return rsp_group_agree(l->group, status);
}

static rsp_status score(const options *given, inputs *in) {
    const launch *l = &in->launch;
    char resolved[PATH_MAX];
    RSP_TRY(launch_start(given->cp, given->threads, &in->launch));
    RSP_TRY(
        rsp_group_agree(l->group, l->leads && given->out ? path_check_new(given->out, resolved) : RSP_OK));
    RSP_TRY(rsp_agree_on(l->group, RSP_OK, &(rsp_fact){"--out", RSP_HASHED, .hash = given->out != NULL}, 1));
    RSP_TRY(source_model_open(l, given->model, HUB_TOKENIZER, &in->model));
    RSP_TRY(inputs_agree(given, in, read_rows(given, in)));

    scoring run = {inputs_learner(given, in), &in->rows, stdout, given->out ? given->out : "standard output",
                   (unsigned)given->add};
    run.learner.keep = KEEP_NOTHING;
    RSP_TRY(rsp_group_agree(l->group, learner_check(&run.learner, l->degree)));
    memory_plan memory;
    memory_plan_make(l, in->model.parameter_count, RECOMPUTE_OFF, given->max_memory, &run.learner, &memory);
    RSP_TRY(rsp_group_agree(l->group, memory_plan_check(&memory, l, &run.learner, RECOMPUTE_OFF)));
    if (l->leads) inputs_describe(in);
    return given->out ? score_into_file(l, &run) : launch_run(l, score_rank, &run);
}

rsp_status run_score(const options *given) {
    inputs in = {0};
    rsp_status status = score(given, &in);
    inputs_free(&in);
    return status;
}
