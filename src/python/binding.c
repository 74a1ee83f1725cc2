/* What the Python package calls beside the public functions. */
#include "python/binding.h"

#include "attention/attention.h"
#include "loss/formulas.h"
#include "plan/batch.h"

rsp_mask_complexity rsp_py_mask_complexity(const rsp_mask *mask) {
    return rsp_complexity_of(mask->blocks.items, mask->blocks.count);
}

static bool looks_ahead(const rsp_block *block) {
    rsp_slice later = block->slice;
    rsp_block part;
    later.lo = 1;
    return rsp_block_within(block, later, &part) && rsp_block_pairs(&part) > 0;
}

bool rsp_py_mask_is_causal(const rsp_mask *mask) {
    for (int64_t i = 0; i < mask->blocks.count; i++)
        if (looks_ahead(&mask->blocks.items[i])) return false;
    return true;
}

static rsp_status filter_tile(void *context, rsp_range queries, rsp_range keys, uint64_t *words) {
    const bool *kept = (*(rsp_py_tile_predicate **)context)(queries.start, queries.end, keys.start, keys.end);
    if (!kept) return RSP_FAIL(RSP_INVALID, "the predicate failed");
    for (int64_t query = queries.start; query < queries.end; query++, kept += rsp_length(keys))
        for (int64_t key = 0; key < rsp_length(keys); key++)
            words[key] &= ~((uint64_t)!kept[key] << query % RSP_BIT_TILE);
    return RSP_OK;
}

rsp_status rsp_py_mask_filter(const rsp_mask *base, const rsp_mask *beside, rsp_py_tile_predicate *keep,
                              rsp_mask **mask) {
    return rsp_mask_filter_tiles(base, beside, filter_tile, (void *)&keep, mask);
}

rsp_status rsp_py_mask_of_batch(const rsp_mask *const *rows, int64_t count, rsp_mask **mask) {
    return rsp_mask_of_batch(rows, count, mask);
}

rsp_status rsp_py_layout_of_batch(const rsp_layout *row, const rsp_mask *batch, rsp_layout **layout) {
    return rsp_layout_of_batch(row, batch, layout);
}

rsp_status rsp_py_recurrence_create(const rsp_mask *mask, const rsp_layout *layout, int rank, int64_t history,
                                    int64_t heads, rsp_recurrence **recurrence) {
    return rsp_recurrence_create(mask, layout, rank, history, heads, recurrence);
}

void rsp_py_recurrence_destroy(rsp_recurrence *recurrence) { rsp_recurrence_destroy(recurrence); }

void rsp_py_compute(rsp_cpu *cpu, const rsp_call *call, char *workspace, int64_t start, int64_t end) {
    rsp_executor executor = {.device = &rsp_cpu_device, .context = cpu, .workspace = workspace};
    rsp_compute(&executor, call, (rsp_range){start, end});
}

rsp_status rsp_py_tiles(const rsp_pass *pass, int64_t step, rsp_tiling tiling, rsp_tile_list *tiles) {
    rsp_range blocks = pass->steps.items[step].items;
    return rsp_lower_to_tiles(pass->blocks.items + blocks.start, rsp_length(blocks), tiling, tiles);
}

void rsp_py_tiles_free(rsp_tile_list *tiles) { free(tiles->items); }

rsp_status rsp_py_grid(const rsp_pass *pass, int64_t step, rsp_grid *grid) {
    rsp_range blocks = pass->steps.items[step].items;
    const rsp_view *views = pass->views.items + pass->steps.items[step].views.start;
    return rsp_lower_to_grid(pass->blocks.items + blocks.start, rsp_length(blocks), views[0].tokens,
                             views[1].tokens, grid);
}

void rsp_py_grid_free(rsp_grid *grid) { rsp_grid_free(grid); }

rsp_status rsp_py_check_given_inputs(const rsp_objective *objective, const rsp_given_inputs *given) {
    return rsp_check_given_inputs(objective, given);
}

void rsp_py_losses(const rsp_objective *objective, const rsp_term *terms, int64_t count,
                   rsp_term_loss *losses) {
    for (int64_t i = 0; i < count; i++) losses[i] = rsp_loss_of_term(objective, terms[i]);
}
