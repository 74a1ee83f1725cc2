/* What the Python package calls beside the public functions. Both ship in one wheel, so none of this is a
 * promise to anyone else. python/ringspan/_library.py mirrors the types. */
#include <ringspan/ringspan.h>

#include "attention/attention.h"
#include "plan/layout.h"
#include "plan/lower.h"

/* Python is the only caller, and reads no prototypes. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

/* For Python to compare with its own. */
RSP_API int64_t rsp_py_size_of_types(void) {
    return sizeof(rsp_mask_options) + sizeof(rsp_slice) + sizeof(rsp_shape) + sizeof(rsp_plan_options) +
           sizeof(rsp_run) + sizeof(rsp_view) + sizeof(rsp_step) + sizeof(rsp_pass) + sizeof(rsp_call) +
           sizeof(rsp_tile) + sizeof(rsp_grid) + sizeof(rsp_head_options) + sizeof(rsp_predictions) +
           sizeof(rsp_head_gradients) + sizeof(rsp_response) + sizeof(rsp_terms_summary);
}

typedef struct mask_facts {
    int64_t documents;
    uint64_t lengths_hash, hash;
    rsp_mask_complexity complexity;
    bool causal;
} mask_facts;

static bool looks_ahead(const rsp_block *block) {
    rsp_slice later = block->slice;
    rsp_block part;
    later.lo = 1;
    return rsp_block_within(block, later, &part) && rsp_block_pairs(&part) > 0;
}

RSP_API void rsp_py_mask_facts(const rsp_mask *mask, mask_facts *facts) {
    *facts = (mask_facts){mask->documents.count, mask->lengths_hash, mask->hash,
                          rsp_complexity_of(mask->blocks.items, mask->blocks.count), true};
    for (int64_t i = 0; i < mask->blocks.count; i++) facts->causal &= !looks_ahead(&mask->blocks.items[i]);
}

/* Returns [queries, keys] of bools, which live until its next call, or NULL to stop. */
typedef const bool *table_maker(int64_t q0, int64_t q1, int64_t k0, int64_t k1);

static rsp_status ask_for_table(void *context, rsp_range queries, rsp_range keys, uint64_t *words) {
    const bool *kept = (*(table_maker **)context)(queries.start, queries.end, keys.start, keys.end);
    if (!kept) return RSP_FAIL(RSP_INVALID, "the predicate failed");
    for (int64_t query = queries.start; query < queries.end; query++, kept += rsp_length(keys))
        for (int64_t key = 0; key < rsp_length(keys); key++)
            words[key] &= ~((uint64_t)!kept[key] << query % RSP_BIT_TILE);
    return RSP_OK;
}

RSP_API rsp_status rsp_py_mask_filter(const rsp_mask *base, table_maker *maker, rsp_mask **mask) {
    return rsp_mask_filter_tiles(base, ask_for_table, (void *)&maker, mask);
}

RSP_API uint64_t rsp_py_layout_hash(const rsp_layout *layout) { return layout->hash; }

RSP_API int64_t rsp_py_first_head(const rsp_plan *plan) { return plan->first_head; }

RSP_API const rsp_pass *rsp_py_pass(const rsp_plan *plan, bool backward) {
    return backward ? &plan->backward : &plan->forward;
}

RSP_API rsp_status rsp_py_cpu_create(int threads, rsp_cpu **cpu) {
    return rsp_cpu_create(threads, NULL, cpu);
}
RSP_API void rsp_py_cpu_destroy(rsp_cpu *cpu) { rsp_cpu_destroy(cpu); }
RSP_API const char *rsp_py_cpu_isa(const rsp_cpu *cpu) { return rsp_cpu_isa(cpu); }

RSP_API void rsp_py_compute(rsp_cpu *cpu, const rsp_call *call, char *workspace, int64_t step) {
    rsp_executor executor = {.device = &rsp_cpu_device, .context = cpu, .workspace = workspace};
    rsp_compute(&executor, call, &call->pass->steps.items[step]);
}

RSP_API rsp_status rsp_py_tiles(const rsp_pass *pass, int64_t step, bool ragged, rsp_tile_list *tiles) {
    rsp_range blocks = pass->steps.items[step].items;
    return rsp_lower_to_tiles(pass->blocks.items + blocks.start, rsp_length(blocks),
                              ragged ? RSP_RAGGED_TILES : RSP_SQUARE_TILES, tiles);
}

RSP_API void rsp_py_tiles_free(rsp_tile_list *tiles) { free(tiles->items); }

RSP_API rsp_status rsp_py_grid(const rsp_pass *pass, int64_t step, rsp_grid *grid) {
    rsp_range blocks = pass->steps.items[step].items;
    const rsp_view *views = pass->views.items + pass->steps.items[step].views.start;
    return rsp_lower_to_grid(pass->blocks.items + blocks.start, rsp_length(blocks), views[0].tokens,
                             views[1].tokens, grid);
}

RSP_API void rsp_py_grid_free(rsp_grid *grid) { rsp_grid_free(grid); }
