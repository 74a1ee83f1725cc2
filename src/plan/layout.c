/* A layout from its runs, and the questions that it answers. */
#include "plan/layout.h"

rsp_status rsp_check_degree(int degree) {
    if (degree > RSP_MAX_DEGREE)
        return RSP_FAIL(RSP_INVALID,
                        "a degree of %d is over the limit of %d ranks on one sequence; use the others for "
                        "data parallelism",
                        degree, RSP_MAX_DEGREE);
    return degree < 1 ? RSP_FAIL(RSP_INVALID, "the degree is 1 to %d, not %d", RSP_MAX_DEGREE, degree)
                      : RSP_OK;
}

rsp_status rsp_check_owners(const rsp_mask *mask, int degree) {
    int64_t shard = rsp_max(rsp_divide_up(mask->tokens, degree), 1);
    if (mask->slice_keys / shard <= RSP_MAX_SLICE_OWNERS) return RSP_OK;
    return RSP_FAIL(RSP_INVALID,
                    "on %d ranks, the keys of the mask's %" PRId64 " slices span %" PRId64
                    " shards in all, over the limit of %d; use larger blocks, a window or fewer ranks",
                    degree, mask->blocks.count, mask->slice_keys / shard, RSP_MAX_SLICE_OWNERS);
}

static rsp_status check_runs(int64_t tokens, int degree, const rsp_run *runs, int64_t count) {
    RSP_TRY(rsp_check_degree(degree));
    if (tokens < 0 || tokens > RSP_MAX_TOKENS)
        return RSP_FAIL(RSP_INVALID, "a layout has 0 to %" PRId64 " tokens, not %" PRId64, RSP_MAX_TOKENS,
                        tokens);
    if (count < 0 || (count > 0 && !runs))
        return RSP_FAIL(RSP_INVALID, "the runs are NULL or their count is negative");
    if (count > RSP_MAX_RUNS)
        return RSP_FAIL(RSP_INVALID, "%" PRId64 " runs are over the limit of %d; use longer ones", count,
                        RSP_MAX_RUNS);
    for (int64_t i = 0; i < count; i++) {
        if (runs[i].rank < 0 || runs[i].rank >= degree)
            return RSP_FAIL(RSP_INVALID, "run %" PRId64 " is on rank %d, but the degree is %d", i,
                            runs[i].rank, degree);
        if (runs[i].start < 0 || runs[i].start > runs[i].end || runs[i].end > tokens)
            return RSP_FAIL(RSP_INVALID,
                            "run %" PRId64 ", [%" PRId64 ", %" PRId64 "), is not a range within the %" PRId64
                            " tokens",
                            i, runs[i].start, runs[i].end, tokens);
    }
    return RSP_OK;
}

/* A counting sort by rank, which also drops empty runs and joins those that touch. */
static rsp_status sort_by_rank(rsp_layout *layout, const rsp_run *runs, int64_t count) {
    int64_t *next;
    RSP_TRY(RSP_NEW(next, layout->degree + 1));
    for (int64_t i = 0; i < count; i++) next[runs[i].rank + 1]++;
    for (int rank = 0; rank < layout->degree; rank++) next[rank + 1] += next[rank];
    for (int64_t i = 0; i < count; i++) layout->by_rank[next[runs[i].rank]++] = runs[i];
    free(next);

    for (int64_t i = 0; i < count; i++) {
        rsp_run run = layout->by_rank[i],
                *last = layout->run_count ? &layout->by_rank[layout->run_count - 1] : NULL;
        if (run.start == run.end) continue;
        layout->first_token[run.rank + 1] += run.end - run.start;
        if (last && last->rank == run.rank && last->end == run.start) {
            last->end = run.end;
        } else {
            layout->by_rank[layout->run_count++] = run;
            layout->first_run[run.rank + 1]++;
        }
    }
    for (int rank = 0; rank < layout->degree; rank++) {
        layout->largest_shard = rsp_max(layout->largest_shard, layout->first_token[rank + 1]);
        layout->first_run[rank + 1] += layout->first_run[rank];
        layout->first_token[rank + 1] += layout->first_token[rank];
    }
    return RSP_OK;
}

static rsp_status fill(rsp_layout *layout, const rsp_run *runs, int64_t count) {
    RSP_TRY(RSP_NEW(layout->by_rank, count));
    RSP_TRY(RSP_NEW(layout->by_start, count));
    RSP_TRY(RSP_NEW(layout->first_run, layout->degree + 1));
    RSP_TRY(RSP_NEW(layout->first_token, layout->degree + 1));
    RSP_TRY(sort_by_rank(layout, runs, count));
    memcpy(layout->by_start, layout->by_rank, (size_t)layout->run_count * sizeof(rsp_run));
    rsp_sort_by_start(layout->by_start, layout->run_count, sizeof(rsp_run));
    for (const rsp_run *run = layout->by_rank; run < layout->by_rank + layout->run_count; run++)
        layout->hash = rsp_hash(rsp_hash(rsp_hash(layout->hash, (uint64_t)run->rank), (uint64_t)run->start),
                                (uint64_t)run->end);
    return RSP_OK;
}

static rsp_status check_cover(const rsp_layout *layout) {
    int64_t covered = 0;
    for (int64_t i = 0; i < layout->run_count && layout->by_start[i].start <= covered; i++) {
        if (layout->by_start[i].start < covered)
            return RSP_FAIL(RSP_INVALID, "two runs hold token %" PRId64, layout->by_start[i].start);
        covered = layout->by_start[i].end;
    }
    return covered == layout->tokens ? RSP_OK : RSP_FAIL(RSP_INVALID, "no run holds token %" PRId64, covered);
}

static rsp_status destroy_on_failure(rsp_layout **layout, rsp_status status) {
    if (status != RSP_OK) {
        rsp_layout_destroy(*layout);
        *layout = NULL;
    }
    return status;
}

rsp_status rsp_layout_from_sound_runs(int64_t tokens, int degree, const rsp_run *runs, int64_t count,
                                      rsp_layout **layout) {
    RSP_TRY(RSP_NEW(*layout, 1));
    **layout = (rsp_layout){.kind = RSP_LAYOUT_CUSTOM, .tokens = tokens, .degree = degree};
    return destroy_on_failure(layout, fill(*layout, runs, count));
}

rsp_status rsp_layout_from_runs(int64_t tokens, int degree, const rsp_run *runs, int64_t count,
                                rsp_layout **layout) {
    *layout = NULL;
    RSP_TRY(check_runs(tokens, degree, runs, count));
    RSP_TRY(rsp_layout_from_sound_runs(tokens, degree, runs, count, layout));
    return destroy_on_failure(layout, check_cover(*layout));
}

void rsp_layout_destroy(rsp_layout *layout) {
    if (!layout) return;
    free(layout->by_rank);
    free(layout->by_start);
    free(layout->first_run);
    free(layout->first_token);
    free(layout);
}

rsp_layout_kind rsp_layout_kind_of(const rsp_layout *layout) { return layout->kind; }

int64_t rsp_layout_tokens(const rsp_layout *layout, int rank) {
    return rank >= 0 && rank < layout->degree ? rsp_tokens_of(layout, (rsp_range){rank, rank + 1}) : -1;
}

const rsp_run *rsp_layout_runs(const rsp_layout *layout, int rank, int64_t *count) {
    bool known = rank >= 0 && rank < layout->degree;
    *count = known ? layout->first_run[rank + 1] - layout->first_run[rank] : -1;
    return known ? layout->by_rank + layout->first_run[rank] : NULL;
}

rsp_status rsp_shard(const rsp_layout *layout, int rank, const void *whole, int64_t token_bytes,
                     void *shard) {
    if (!layout) return RSP_FAIL(RSP_INVALID, "the layout is NULL");
    int64_t count;
    const rsp_run *runs = rsp_layout_runs(layout, rank, &count);
    if (count < 0) return RSP_FAIL(RSP_INVALID, "a layout of degree %d has no rank %d", layout->degree, rank);
    if (token_bytes < 1 || (count > 0 && (!whole || !shard)))
        return RSP_FAIL(RSP_INVALID, "rsp_shard needs both arrays and at least one byte a token");
    char *to = shard;
    for (int64_t i = 0; i < count; i++) {
        int64_t bytes = (runs[i].end - runs[i].start) * token_bytes;
        memcpy(to, (const char *)whole + runs[i].start * token_bytes, (size_t)bytes);
        to += bytes;
    }
    return RSP_OK;
}
