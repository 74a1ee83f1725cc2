#include "train/sharding.h"

#include "base/sorted.h"

/* The balanced layout may round once at each of its cuts. */
int64_t most_shard_tokens(int64_t row_tokens, int degree) {
    return rsp_min(rsp_divide_up(row_tokens, degree) + 64, row_tokens);
}

rsp_status sharder_init(sharder *s, int rank, int degree, rsp_shape shape, splitting how,
                        int64_t most_row_tokens) {
    *s = (sharder){.rank = rank, .degree = degree, .shape = shape, .how = how};
    int64_t tokens = most_shard_tokens(most_row_tokens, degree);
    RSP_TRY(RSP_NEW(s->ids, tokens));
    return RSP_NEW(s->positions, tokens);
}

void sharder_free(sharder *s) {
    rsp_plan_destroy(s->plan);
    rsp_terms_destroy(s->terms);
    free(s->stretches.items);
    free(s->lengths.items);
    free(s->parents.items);
    free(s->first_stretches.items);
    free(s->responses.items);
    free(s->loss_mask.items);
    free(s->ids);
    free(s->positions);
    free(s->targets.items);
    free(s->sources.items);
}

static int64_t row_end(const sharder *s) {
    return s->stretches.count ? s->stretches.items[s->stretches.count - 1].tokens.end : 0;
}

static rsp_status add_stretch(sharder *s, const piece *p, rsp_range positions, int64_t parent) {
    stretch made = {
        {row_end(s), row_end(s) + rsp_length(positions)}, p->tokens.start + positions.start, positions.start};
    RSP_TRY(RSP_PUSH(s->stretches, made));
    RSP_TRY(RSP_PUSH(s->lengths, rsp_length(positions)));
    return RSP_PUSH(s->parents, parent);
}

/* A shared prompt is a stretch of its own, which its responses continue. */
static rsp_status add_piece(sharder *s, const int32_t *labels, const piece *p) {
    RSP_TRY(RSP_PUSH(s->first_stretches, s->stretches.count));
    int64_t parent =
        p->prompt > 0 ? s->first_stretches.items[s->first_stretches.count - 1 - p->behind_holder] : -1;
    if (p->prompt > 0 && p->behind_holder == 0) RSP_TRY(add_stretch(s, p, (rsp_range){0, p->prompt}, -1));
    int64_t start = row_end(s) + p->targets.start - p->tokens.start - p->prompt;
    int64_t after = (parent < 0 ? start : s->stretches.items[parent].tokens.end) - 1;
    RSP_TRY(add_stretch(s, p, (rsp_range){p->prompt, rsp_length(p->tokens)}, parent));
    for (int64_t i = p->targets.start; labels && i < p->targets.end; i++)
        RSP_TRY(RSP_PUSH(s->loss_mask, labels[i] != NO_LABEL));
    return RSP_PUSH(s->responses, (rsp_response){start, rsp_length(p->targets), after});
}

/* A token's position comes from its place in its piece, wherever its neighbours are. */
static void take_run(sharder *s, const dataset *data, rsp_run run, shard *made) {
    const stretch *at =
        s->stretches.items + RSP_FIRST_ABOVE(s->stretches.items, s->stretches.count, tokens.end, run.start);
    for (int64_t index = run.start; index < run.end; index++, made->tokens++) {
        while (index == at->tokens.end) at++;
        s->ids[made->tokens] = data->ids.items[at->source + index - at->tokens.start];
        s->positions[made->tokens] = at->position + index - at->tokens.start;
    }
}

static rsp_status take_targets(sharder *s, const int32_t *labels, const row *whole, rsp_predictions *made) {
    const rsp_terms_summary *terms = rsp_terms_summarize(s->terms);
    s->targets.count = s->sources.count = 0;
    for (int64_t i = 0, sample = 0, first_entry = 0; i < terms->count; i++) {
        for (; sample < terms->sample_of[i]; sample++)
            first_entry += rsp_length(whole->pieces[sample].targets);
        int64_t source = whole->pieces[sample].targets.start + terms->entry_of[i] - first_entry;
        RSP_TRY(RSP_PUSH(s->sources, source));
        RSP_TRY(RSP_PUSH(s->targets, labels[source]));
    }
    made->count = terms->count, made->rows = terms->row_of, made->targets = s->targets.items;
    return RSP_OK;
}

rsp_status sharder_cut(sharder *s, const dataset *data, const int32_t *labels, const row *whole,
                       shard *made) {
    rsp_plan_destroy(s->plan);
    rsp_terms_destroy(s->terms);
    s->plan = NULL, s->terms = NULL;
    s->stretches.count = s->lengths.count = s->parents.count = s->first_stretches.count = 0;
    s->responses.count = s->loss_mask.count = 0;
    for (int64_t i = 0; i < whole->piece_count; i++) RSP_TRY(add_piece(s, labels, &whole->pieces[i]));

    rsp_mask_options options = RSP_MASK_DEFAULTS;
    options.parents = s->parents.items;
    rsp_mask *mask = NULL;
    rsp_layout *layout = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_mask_from_documents(s->lengths.items, s->lengths.count, &options, &mask));
    RSP_TRY_OR_DONE(rsp_layout_create(s->how.layout, (const rsp_mask *[]){mask}, 1, s->degree, &s->shape,
                                      &s->how.plan, &layout));
    RSP_TRY_OR_DONE(rsp_plan_create(mask, layout, s->rank, &s->shape, &s->how.plan, &s->plan));
    RSP_TRY_OR_DONE(rsp_terms_create(layout, s->rank, s->responses.items, s->responses.count,
                                     labels ? s->loss_mask.items : NULL, &s->terms));

    *made = (shard){s->plan, 0, s->ids, s->positions, RSP_PREDICTIONS_DEFAULTS};
    int64_t run_count;
    const rsp_run *runs = rsp_layout_runs(layout, s->rank, &run_count);
    for (int64_t i = 0; i < run_count; i++) take_run(s, data, runs[i], made);
    status = take_targets(s, labels ? labels : data->ids.items, whole, &made->predictions);
done:
    rsp_layout_destroy(layout);
    rsp_mask_destroy(mask);
    return status;
}
