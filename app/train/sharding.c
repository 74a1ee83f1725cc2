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
    RSP_TRY(RSP_NEW(s->positions, tokens));
    return RSP_NEW(s->terms, tokens);
}

void sharder_free(sharder *s) {
    rsp_plan_destroy(s->plan);
    free(s->ids);
    free(s->positions);
    free(s->terms);
    free(s->lengths.items);
    free(s->places.items);
}

/* A token's position and target come from its place in its document, wherever its neighbours are. */
static void take_run(sharder *s, const dataset *data, const row *whole, rsp_run run, double weight,
                     shard *made) {
    int64_t piece = RSP_FIRST_ABOVE(s->places.items, s->places.count, end, run.start);
    for (int64_t index = run.start; index < run.end; index++, made->tokens++) {
        piece += index == s->places.items[piece].end;
        int64_t position = index - s->places.items[piece].start, at = whole->pieces[piece].start + position;
        s->ids[made->tokens] = data->ids.items[at];
        s->positions[made->tokens] = position;
        if (at + 1 < whole->pieces[piece].end && data->labels.items[at + 1] != NO_LABEL)
            s->terms[made->term_count++] = (rsp_term){made->tokens, data->labels.items[at + 1], weight};
    }
}

static rsp_status measure_pieces(sharder *s, const row *whole) {
    s->lengths.count = s->places.count = 0;
    for (int64_t i = 0, start = 0; i < whole->piece_count; start += rsp_length(whole->pieces[i++])) {
        RSP_TRY(RSP_PUSH(s->lengths, rsp_length(whole->pieces[i])));
        RSP_TRY(RSP_PUSH(s->places, (rsp_range){start, start + rsp_length(whole->pieces[i])}));
    }
    return RSP_OK;
}

rsp_status sharder_cut(sharder *s, const dataset *data, const row *whole, double weight, shard *made) {
    rsp_mask *mask = NULL;
    rsp_layout *layout = NULL;
    rsp_status status;
    rsp_plan_destroy(s->plan);
    s->plan = NULL;
    RSP_TRY_OR_DONE(measure_pieces(s, whole));
    RSP_TRY_OR_DONE(rsp_mask_from_documents(s->lengths.items, s->lengths.count, NULL, &mask));
    RSP_TRY_OR_DONE(rsp_layout_create(s->how.layout, (const rsp_mask *[]){mask}, 1, s->degree, &s->shape,
                                      &s->how.plan, &layout));
    RSP_TRY_OR_DONE(rsp_plan_create(mask, layout, s->rank, &s->shape, &s->how.plan, &s->plan));

    *made = (shard){.plan = s->plan, .ids = s->ids, .positions = s->positions, .terms = s->terms};
    int64_t run_count;
    const rsp_run *runs = rsp_layout_runs(layout, s->rank, &run_count);
    for (int64_t i = 0; i < run_count; i++) take_run(s, data, whole, runs[i], weight, made);
done:
    rsp_layout_destroy(layout);
    rsp_mask_destroy(mask);
    return status;
}
