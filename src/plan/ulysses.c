#include "plan/ulysses.h"

#include "base/half.h"

int64_t rsp_most_key_elements(const rsp_ulysses_groups *groups, const rsp_shape *shape) {
    int64_t most_heads = 0;
    for (int64_t rank = 0; rank < groups->degree; rank++)
        most_heads = rsp_max(most_heads, rsp_length(rsp_kv_heads_of(groups, shape, rank)));
    return most_heads * (shape->dim + shape->value_dim);
}

/* For each node, a relaying rank packs its own key, and holds a key on its way out, its share of that node's
 * keys, and a copy of that share for each rank of its own node. */
int64_t rsp_most_keys_out(const rsp_ulysses_groups *groups) {
    if (!groups->relayed)
        return rsp_min(groups->all_at_once ? groups->degree : groups->size, groups->degree - 1);
    int64_t largest = groups->nodes->largest, smallest = groups->nodes->smallest;
    int64_t copies = largest == smallest ? largest : 2 * largest - 1;
    return groups->nodes->count * (2 + rsp_divide_up(largest, smallest) + copies);
}

/* Sent keys and received keys are both double-buffered, and in backward so are their fp32 gradients. This
 * is the most that those buffers grow when every owner's chunk gets one more token. */
static int64_t bytes_per_token(const rsp_ulysses_groups *groups, const rsp_shape *shape, bool backward) {
    int64_t out = rsp_most_keys_out(groups), in = groups->relayed ? groups->degree : out;
    return 2 * (out + in) * rsp_most_key_elements(groups, shape) *
           (rsp_type_bytes(shape->type) + (backward ? 4 : 0));
}

int64_t rsp_budget_for(const rsp_ulysses_groups *groups, const rsp_shape *shape, int64_t tokens) {
    return tokens * bytes_per_token(groups, shape, true) + RSP_ALIGNMENT_SLACK;
}

int64_t rsp_chunks_for(const rsp_ulysses_groups *groups, const rsp_layout *layout, const rsp_shape *shape,
                       int64_t budget, bool backward) {
    int64_t each = budget > 0 ? bytes_per_token(groups, shape, backward) : 0;
    if (each == 0) return 1;
    int64_t tokens = (budget - RSP_ALIGNMENT_SLACK) / each;
    return tokens < 1 ? 0 : rsp_max(rsp_divide_up(layout->largest_shard, tokens), 1);
}

static rsp_status add_blocks_of(const rsp_mask *mask, const rsp_layout *layout, rsp_range ranks,
                                rsp_block_list *blocks) {
    for (int64_t i = layout->first_run[ranks.start], row = 0; i < layout->first_run[ranks.end]; i++) {
        rsp_range run = {layout->by_rank[i].start, layout->by_rank[i].end};
        rsp_range near = rsp_blocks_near(mask->blocks.items, mask->blocks.count, run);
        for (int64_t j = near.start; j < near.end; j++) {
            rsp_block part;
            if (!rsp_block_clip(&mask->blocks.items[j], run, RSP_ALL_ROWS, &part)) continue;
            part.q_row += row - run.start;
            RSP_TRY(RSP_PUSH(*blocks, part));
        }
        row += rsp_length(run);
    }
    return RSP_OK;
}

rsp_status rsp_blocks_of(const rsp_mask *mask, const rsp_layout *layout, rsp_range ranks,
                         rsp_block_list *blocks) {
    blocks->count = 0;
    return add_blocks_of(mask, layout, ranks, blocks);
}

rsp_status rsp_blocks_of_node(const rsp_mask *mask, const rsp_layout *layout, const rsp_nodes *nodes,
                              int64_t node, rsp_block_list *blocks) {
    blocks->count = 0;
    for (int64_t i = nodes->first[node]; i < nodes->first[node + 1]; i++)
        RSP_TRY(add_blocks_of(mask, layout, (rsp_range){nodes->ranks[i], nodes->ranks[i] + 1}, blocks));
    return RSP_OK;
}

rsp_status rsp_add_keys(rsp_range_list *keys, rsp_range more) {
    rsp_range *last = keys->count ? &keys->items[keys->count - 1] : NULL;
    if (!last || more.start > last->end || more.end < last->start) return RSP_PUSH(*keys, more);
    *last = (rsp_range){rsp_min(last->start, more.start), rsp_max(last->end, more.end)};
    return RSP_OK;
}

rsp_status rsp_keys_seen(const rsp_block_list *blocks, rsp_range_list *keys) {
    keys->count = 0;
    for (int64_t i = 0; i < blocks->count; i++) {
        const rsp_block *block = &blocks->items[i];
        if (!block->bits) RSP_TRY(rsp_add_keys(keys, rsp_key_rows(block)));
        for (int64_t key = block->slice.k0; block->bits && key < block->slice.k1; key++)
            if (rsp_block_query_bits(block, key, block->slice.q0))
                RSP_TRY(rsp_add_keys(keys, (rsp_range){key, key + 1}));
    }
    return rsp_merge_keys(keys);
}

rsp_status rsp_merge_keys(rsp_range_list *keys) {
    int64_t count = keys->count;
    rsp_sort_by_start(keys->items, count, sizeof *keys->items);
    keys->count = 0;
    for (int64_t i = 0; i < count; i++) RSP_TRY(rsp_add_keys(keys, keys->items[i])); /* in place */
    return RSP_OK;
}
