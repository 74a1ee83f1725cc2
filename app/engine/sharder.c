/* Builds a row's masks, layout, plans and loss terms, and picks out this rank's tokens. */
#include "engine/sharder.h"

#include "base/sorted.h"

/* The balanced layout may round up once at each of its cuts. */
int64_t most_shard_tokens(int64_t row_tokens, int degree) {
    return rsp_min(rsp_divide_up(row_tokens, degree) + 64, row_tokens);
}

rsp_status sharder_init(sharder *s, int rank, int degree, const model_config *config, splitting how,
                        int64_t most_row_tokens) {
    *s = (sharder){.rank = rank, .degree = degree, .config = config, .how = how};
    int64_t tokens = most_shard_tokens(most_row_tokens, degree);
    RSP_TRY(RSP_NEW(s->ids, tokens));
    RSP_TRY(RSP_NEW(s->indices, tokens));
    return RSP_NEW(s->positions, tokens);
}

static void forget_row(sharder *s) {
    for (mask_kind kind = 0; kind < MASK_KINDS; kind++)
        rsp_plan_destroy(s->plans[kind]), s->plans[kind] = NULL;
    rsp_terms_destroy(s->terms);
    s->terms = NULL;
    s->segments.count = s->lengths.count = s->parents.count = s->first_segments.count = 0;
    s->responses.count = s->loss_mask.count = s->targets.count = 0;
}

void sharder_free(sharder *s) {
    forget_row(s);
    free(s->segments.items);
    free(s->lengths.items);
    free(s->parents.items);
    free(s->first_segments.items);
    free(s->responses.items);
    free(s->loss_mask.items);
    free(s->ids);
    free(s->positions);
    free(s->indices);
    free(s->targets.items);
}

static int64_t row_end(const sharder *s) {
    return s->segments.count ? s->segments.items[s->segments.count - 1].tokens.end : 0;
}

static rsp_status add_segment(sharder *s, rsp_range positions, int64_t parent) {
    segment made = {{row_end(s), row_end(s) + rsp_length(positions)}, positions.start};
    RSP_TRY(RSP_PUSH(s->segments, made));
    RSP_TRY(RSP_PUSH(s->lengths, rsp_length(positions)));
    return RSP_PUSH(s->parents, parent);
}

/* A shared prompt is a segment of its own, which its responses continue. */
static rsp_status add_sample(sharder *s, const sample *p) {
    RSP_TRY(RSP_PUSH(s->first_segments, s->segments.count));
    int64_t parent =
        p->prompt > 0 ? s->first_segments.items[s->first_segments.count - 1 - p->prompt_distance] : -1;
    if (p->prompt > 0 && p->prompt_distance == 0) RSP_TRY(add_segment(s, (rsp_range){0, p->prompt}, -1));
    int64_t start = row_end(s) + p->targets.start - p->tokens.start - p->prompt;
    int64_t after = (parent < 0 ? start : s->segments.items[parent].tokens.end) - 1;
    RSP_TRY(add_segment(s, (rsp_range){p->prompt, rsp_length(p->tokens)}, parent));
    return RSP_PUSH(s->responses, (rsp_response){start, rsp_length(p->targets), after});
}

/* A token's position is its offset in its sample, wherever the neighbouring tokens are. */
static void take_run(sharder *s, const row_content *content, rsp_run run, shard *made) {
    const segment *at =
        s->segments.items + RSP_FIRST_ABOVE(s->segments.items, s->segments.count, tokens.end, run.start);
    for (int64_t index = run.start; index < run.end; index++, made->tokens++) {
        while (index == at->tokens.end) at++;
        s->ids[made->tokens] = content->ids.items[index];
        s->indices[made->tokens] = index;
        s->positions[made->tokens] = at->position + index - at->tokens.start;
    }
}

static rsp_status take_terms(sharder *s, const rsp_layout *layout, const row_content *content, shard *made) {
    for (int64_t i = 0; i < content->targets.count; i++)
        RSP_TRY(RSP_PUSH(s->loss_mask, content->targets.items[i] != NO_LABEL));
    RSP_TRY(rsp_terms_create(layout, s->rank, s->responses.items, s->responses.count, s->loss_mask.items,
                             &s->terms));
    const rsp_terms_summary *terms = rsp_terms_summarize(s->terms);
    for (int64_t i = 0; i < terms->count; i++)
        RSP_TRY(RSP_PUSH(s->targets, content->targets.items[terms->entry_of[i]]));
    made->terms = s->terms, made->targets = s->targets.items;
    return RSP_OK;
}

/* One layout serves all layers, so each kind of mask is weighted by the number of layers that use it. */
static rsp_status make_plans(sharder *s, rsp_mask *masks[MASK_KINDS], rsp_layout **layout) {
    const model_config *c = s->config;
    const rsp_mask *by_layer[MOST_LAYERS];
    for (int64_t i = 0; i < c->layers; i++) {
        mask_kind kind = c->mask_of_layer[i];
        rsp_mask_options options = RSP_MASK_DEFAULTS;
        options.parents = s->parents.items;
        if (kind == MASK_WINDOW) options.window_left = c->window - 1;
        if (!masks[kind])
            RSP_TRY(rsp_mask_from_documents(s->lengths.items, s->lengths.count, &options, &masks[kind]));
        by_layer[i] = masks[kind];
    }
    rsp_shape shape = config_shape(c, s->how.type);
    RSP_TRY(rsp_layout_create(s->how.layout, by_layer,
                              masks[MASK_CAUSAL] && masks[MASK_WINDOW] ? c->layers : 1, s->degree, &shape,
                              &s->how.plan, layout));
    for (mask_kind kind = 0; kind < MASK_KINDS; kind++)
        if (masks[kind])
            RSP_TRY(rsp_plan_create(masks[kind], *layout, s->rank, &shape, &s->how.plan, &s->plans[kind]));
    return RSP_OK;
}

rsp_status sharder_cut(sharder *s, const row *whole, const row_content *content, shard *made) {
    forget_row(s);
    for (int64_t i = 0; i < whole->sample_count; i++) RSP_TRY(add_sample(s, &whole->samples[i]));

    rsp_mask *masks[MASK_KINDS] = {0};
    rsp_layout *layout = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(make_plans(s, masks, &layout));
    *made = (shard){{s->plans[MASK_CAUSAL], s->plans[MASK_WINDOW]},
                    0,
                    s->ids,
                    s->positions,
                    .dropout.indices = s->indices};
    int64_t run_count;
    const rsp_run *runs = rsp_layout_runs(layout, s->rank, &run_count);
    for (int64_t i = 0; i < run_count; i++) take_run(s, content, runs[i], made);
    status = take_terms(s, layout, content, made);
done:
    rsp_layout_destroy(layout);
    for (mask_kind kind = 0; kind < MASK_KINDS; kind++) rsp_mask_destroy(masks[kind]);
    return status;
}
