/* The built-in layouts, and the choice among them. */
#include <math.h>

#include "plan/balance.h"
#include "plan/choice.h"
#include "plan/sections.h"

typedef struct request {
    RSP_LIST(rsp_weighted_mask) masks;
    const rsp_mask *first;
    int degree;
    rsp_nodes *nodes;
    bool is_auto;
} request;

static rsp_status add_contiguous(const request *r, rsp_run_list *runs) {
    for (int rank = 0; rank < r->degree; rank++)
        RSP_TRY(RSP_PUSH(*runs, (rsp_run){rsp_cut(r->first->tokens, r->degree, rank),
                                          rsp_cut(r->first->tokens, r->degree, rank + 1), rank}));
    return RSP_OK;
}

/* Tokens that the chunks cannot share equally go to the ranks in turn, from `*next` on. */
static rsp_status add_zigzag_over(rsp_range tokens, int degree, int64_t *next, rsp_run_list *runs) {
    int64_t chunks = 2 * (int64_t)degree, left_over = rsp_length(tokens) % chunks, start = tokens.start;
    for (int64_t chunk = 0; chunk < chunks && start < tokens.end; chunk++) {
        int rank = (int)(chunk < degree ? chunk : chunks - 1 - chunk);
        int64_t place = chunk < degree ? rank : degree + rank;
        int64_t end = start + rsp_length(tokens) / chunks + ((place - *next + chunks) % chunks < left_over);
        if (end > start) RSP_TRY(RSP_PUSH(*runs, (rsp_run){start, end, rank}));
        start = end;
    }
    *next = (*next + left_over) % chunks;
    return RSP_OK;
}

static rsp_status add_zigzag(const request *r, rsp_run_list *runs) {
    int64_t next = 0;
    return add_zigzag_over((rsp_range){0, r->first->tokens}, r->degree, &next, runs);
}

static rsp_status add_zigzag_documents(const request *r, rsp_run_list *runs) {
    int64_t next = 0, most = rsp_max_zigzag_documents(r->degree);
    if (r->first->documents.count > most)
        return RSP_FAIL(RSP_INVALID,
                        "%" PRId64 " documents are over zigzag-documents' limit of %" PRId64
                        " on %d ranks; use the balanced layout",
                        r->first->documents.count, most, r->degree);
    for (int64_t i = 0; i < r->first->documents.count; i++)
        RSP_TRY(add_zigzag_over(r->first->documents.items[i].tokens, r->degree, &next, runs));
    return RSP_OK;
}

static rsp_status add_balanced(const request *r, rsp_run_list *runs) {
    return rsp_balance(r->masks.items, r->masks.count, (rsp_pool){0, 0}, r->nodes, runs);
}

/* `auto` keeps the shards as equal as every other layout does. */
static rsp_status add_whole_documents(const request *r, rsp_run_list *runs) {
    enum { MOST_EXTRA_TOKENS = 48 };
    int64_t extra = r->is_auto ? 0 : rsp_min(MOST_EXTRA_TOKENS, r->first->tokens / r->degree / 64);
    return rsp_balance_whole_documents(r->masks.items, r->masks.count, r->nodes, extra, runs);
}

static rsp_status (*const kinds[])(const request *, rsp_run_list *) = {
    [RSP_LAYOUT_CONTIGUOUS] = add_contiguous,
    [RSP_LAYOUT_ZIGZAG] = add_zigzag,
    [RSP_LAYOUT_ZIGZAG_DOCUMENTS] = add_zigzag_documents,
    [RSP_LAYOUT_BALANCED] = add_balanced,
    [RSP_LAYOUT_WHOLE_DOCUMENTS] = add_whole_documents,
};

static rsp_status make(const request *r, rsp_layout_kind kind, rsp_layout **layout) {
    rsp_run_list runs = {0};
    rsp_status status = kinds[kind](r, &runs);
    if (status == RSP_OK)
        status = rsp_layout_from_runs(r->first->tokens, r->degree, runs.items, runs.count, layout);
    if (status == RSP_OK) (*layout)->kind = kind;
    free(runs.items);
    return status;
}

/* The predicted seconds of all layers. It stops early once the sum is sure to be at least `bound`. */
static rsp_status layout_seconds(const request *r, const rsp_layout *layout, const rsp_shape *shape,
                                 const rsp_plan_options *options, double bound, double *total) {
    *total = 0;
    if (options->recurrent_layers > 0)
        RSP_TRY(rsp_recurrent_seconds(r->first, layout, shape, options, r->nodes, total));
    *total *= (double)options->recurrent_layers;
    for (int64_t i = 0; i < r->masks.count && *total < bound; i++) {
        rsp_plan_options choice = *options;
        double layers = (double)r->masks.items[i].layers, seconds;
        RSP_TRY(rsp_choose_strategy(r->masks.items[i].mask, layout, shape, &choice, (bound - *total) / layers,
                                    &seconds));
        *total += seconds * layers;
    }
    return RSP_OK;
}

/* The cost model does not see that kernels are slow on short runs, so layouts with those are left out. */
static bool is_candidate(const request *r, rsp_layout_kind kind) {
    enum { SHORTEST_MEAN_RUN = 256 };
    int64_t documents = r->first->documents.count;
    if (kind == RSP_LAYOUT_WHOLE_DOCUMENTS)
        return documents > r->degree && r->first->tokens / documents >= SHORTEST_MEAN_RUN &&
               documents <= RSP_MAX_WORK / 16 / r->degree;
    return kind != RSP_LAYOUT_ZIGZAG_DOCUMENTS ||
           (documents > 1 && documents <= rsp_max_zigzag_documents(r->degree) &&
            r->first->tokens / documents / 2 / r->degree >= SHORTEST_MEAN_RUN);
}

static rsp_status choose(const request *r, const rsp_shape *shape, const rsp_plan_options *options,
                         rsp_layout **best) {
    static const rsp_layout_kind order[] = {RSP_LAYOUT_ZIGZAG, RSP_LAYOUT_CONTIGUOUS,
                                            RSP_LAYOUT_WHOLE_DOCUMENTS, RSP_LAYOUT_BALANCED,
                                            RSP_LAYOUT_ZIGZAG_DOCUMENTS};
    RSP_TRY(rsp_check_shape(shape));
    if (r->degree == 1) return make(r, RSP_LAYOUT_CONTIGUOUS, best);
    double bound = INFINITY;
    for (int64_t i = 0; i < RSP_COUNT(order); i++) {
        if (!is_candidate(r, order[i])) continue;
        rsp_layout *layout = NULL;
        double seconds = INFINITY;
        RSP_TRY(make(r, order[i], &layout));
        rsp_status status = layout_seconds(r, layout, shape, options, bound, &seconds);
        if (status == RSP_OK && (seconds < bound || !*best)) {
            rsp_layout *beaten = *best;
            *best = layout, layout = beaten, bound = seconds * RSP_CLEARLY_LESS;
        }
        rsp_layout_destroy(layout);
        RSP_TRY(status);
    }
    return RSP_OK;
}

static rsp_status gather_masks(request *r, const rsp_mask *const *masks, int64_t count) {
    if (!masks || count < 1) return RSP_FAIL(RSP_INVALID, "a layout needs at least one mask");
    for (int64_t i = 0; i < count; i++) {
        if (!masks[i]) return RSP_FAIL(RSP_INVALID, "mask %" PRId64 " is NULL", i);
        if (masks[i]->tokens != masks[0]->tokens)
            return RSP_FAIL(RSP_INVALID, "mask %" PRId64 " has %" PRId64 " tokens, but mask 0 has %" PRId64,
                            i, masks[i]->tokens, masks[0]->tokens);
        RSP_TRY(rsp_check_owners(masks[i], r->degree));
        int64_t known = 0;
        while (known < r->masks.count && r->masks.items[known].mask->hash != masks[i]->hash) known++;
        if (known == r->masks.count) RSP_TRY(RSP_PUSH(r->masks, (rsp_weighted_mask){masks[i], 0}));
        r->masks.items[known].layers++;
    }
    r->first = masks[0];
    return RSP_OK;
}

rsp_status rsp_layout_create(rsp_layout_kind kind, const rsp_mask *const *masks, int64_t mask_count,
                             int degree, const rsp_shape *shape, const rsp_plan_options *options,
                             rsp_layout **layout) {
    *layout = NULL;
    if ((uint64_t)kind >= (uint64_t)RSP_COUNT(kinds))
        return RSP_FAIL(RSP_INVALID, "%d is not a built-in kind of layout", (int)kind);
    RSP_TRY(rsp_check_degree(degree));
    request r = {.degree = degree, .is_auto = kind == RSP_LAYOUT_AUTO};
    rsp_plan_options taken;
    RSP_TRY(rsp_take_plan_options(options, degree, &taken));
    rsp_status status = gather_masks(&r, masks, mask_count);
    if (status == RSP_OK) status = rsp_nodes_find(&taken, degree, &r.nodes);
    if (status == RSP_OK)
        status = kind == RSP_LAYOUT_AUTO ? choose(&r, shape, &taken, layout) : make(&r, kind, layout);
    if (status != RSP_OK) {
        rsp_layout_destroy(*layout);
        *layout = NULL;
    }
    free(r.masks.items);
    free(r.nodes);
    return status;
}
