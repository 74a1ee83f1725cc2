#include "plan/exact_order.h"

/* Something to sort by `key`. */
typedef struct ranked {
    int64_t key, item;
} ranked;

/* The most tokens in a chunk: of all owners, and of each. */
typedef struct limits {
    int64_t tokens, of_an_owner;
} limits;

static int64_t reversed(int64_t number, int64_t power_of_two) {
    int64_t result = 0;
    for (int64_t bit = 1; bit < power_of_two; bit *= 2) result = 2 * result + ((number & bit) != 0);
    return result;
}

static rsp_status cut_into_tiles(const rsp_mask *mask, rsp_exact_order *order) {
    for (int64_t i = 0; i < mask->documents.count; i++) {
        rsp_range tokens = mask->documents.items[i].tokens;
        if (mask->documents.items[i].position != 0)
            return RSP_FAIL(RSP_UNSUPPORTED,
                            "exact mode cannot share a prompt; give each response its own copy of it");
        for (int64_t start = tokens.start; start < tokens.end; start += RSP_KEY_TILE)
            RSP_TRY(RSP_PUSH(order->tiles,
                             (rsp_key_tile){.keys = {start, rsp_min(start + RSP_KEY_TILE, tokens.end)}}));
    }
    return RSP_OK;
}

/* A document's tiles come at equal steps through the merged order. Documents start at multiples of the golden
 * ratio within their first step, or the short ones would all come at once. */
static void merge_documents(const rsp_mask *mask, rsp_exact_order *order, ranked *merged) {
    for (int64_t i = 0, first = 0; i < mask->documents.count; i++) {
        int64_t count = rsp_divide_up(rsp_length(mask->documents.items[i].tokens), RSP_KEY_TILE), power = 1;
        while (power < count) power *= 2;
        for (int64_t number = 0, done = 0; number < power; number++) {
            int64_t tile = first + reversed(number, power);
            if (tile >= first + count) continue;
            int64_t moment = (done << 32 | (uint32_t)(i * 0x9e3779b9)) / count;
            order->tiles.items[tile].fold = first + done++;
            merged[tile] = (ranked){moment * RSP_MAX_TOKENS + tile, tile};
        }
        first += count;
    }
    rsp_sort_by_start(merged, order->tiles.count, sizeof *merged);
}

/* An owner's keys go out once for each other rank, or more often under relay. */
static int64_t copies_out(const rsp_ulysses_groups *groups) {
    return groups->relayed ? rsp_most_keys_out(groups) : groups->degree - 1;
}

/* A chunk's keys arrive in two buffers and are ordered in a third, and go out through two. */
int64_t rsp_least_exact_budget(const rsp_ulysses_groups *groups, const rsp_shape *shape) {
    int64_t bytes = rsp_most_key_elements(groups, shape) * rsp_type_bytes(shape->type);
    return RSP_KEY_TILE * (3 + 2 * copies_out(groups)) * bytes + RSP_ALIGNMENT_SLACK;
}

/* What comes in and what goes out both get a tile, and half of what is left. */
static rsp_status find_limits(const rsp_layout *layout, const rsp_ulysses_groups *groups,
                              const rsp_shape *shape, int64_t budget, limits *most) {
    enum { SHARDS_WITHOUT_A_BUDGET = 8 };
    int64_t readers = copies_out(groups), least = rsp_least_exact_budget(groups, shape);
    int64_t bytes = rsp_most_key_elements(groups, shape) * rsp_type_bytes(shape->type);
    int64_t spare = budget > 0 ? (budget - least) / bytes : SHARDS_WITHOUT_A_BUDGET * layout->largest_shard;
    if (budget > 0 && budget < least && readers > 0)
        return RSP_FAIL(RSP_INVALID,
                        "a key budget of %" PRId64 " bytes is too small for exact mode, which needs %" PRId64,
                        budget, least);
    most->tokens = RSP_KEY_TILE + rsp_max(spare, 0) / 2 / 3;
    most->of_an_owner = readers > 0 ? RSP_KEY_TILE + spare / 2 / (2 * readers) : most->tokens;
    return RSP_OK;
}

/* Adds keys to their owners' counts, and says whether all stay within `most`. */
static bool count_by_owner(const rsp_layout *layout, rsp_range keys, int64_t most, int64_t *counts) {
    bool fits = true;
    for (int64_t i = RSP_FIRST_ABOVE(layout->by_start, layout->run_count, end, keys.start);
         i < layout->run_count && layout->by_start[i].start < keys.end; i++) {
        rsp_run run = layout->by_start[i];
        counts[run.rank] += rsp_length(rsp_intersect(keys, (rsp_range){run.start, run.end}));
        fits &= counts[run.rank] <= most;
    }
    return fits;
}

static void cut_into_chunks(const rsp_layout *layout, const ranked *merged, limits most, int64_t *counts,
                            rsp_exact_order *order) {
    for (int64_t i = 0, tokens = 0; i < order->tiles.count; i++) {
        rsp_key_tile *tile = &order->tiles.items[merged[i].item];
        tokens += rsp_length(tile->keys);
        if (i == 0 || tokens > most.tokens || !count_by_owner(layout, tile->keys, most.of_an_owner, counts)) {
            order->chunks++;
            tokens = rsp_length(tile->keys);
            memset(counts, 0, (size_t)layout->degree * sizeof *counts);
            count_by_owner(layout, tile->keys, most.of_an_owner, counts);
        }
        tile->chunk = order->chunks - 1;
    }
}

rsp_status rsp_exact_order_find(const rsp_mask *mask, const rsp_layout *layout,
                                const rsp_ulysses_groups *groups, const rsp_shape *shape, int64_t budget,
                                rsp_exact_order *order) {
    limits most;
    RSP_TRY(find_limits(layout, groups, shape, budget, &most));
    RSP_TRY(cut_into_tiles(mask, order));
    ranked *merged = NULL;
    int64_t *counts = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(RSP_NEW(merged, order->tiles.count));
    RSP_TRY_OR_DONE(RSP_NEW(counts, layout->degree));
    merge_documents(mask, order, merged);
    cut_into_chunks(layout, merged, most, counts, order);
    if (budget > 0 && order->chunks * order->tiles.count > RSP_MAX_WORK)
        status = RSP_FAIL(RSP_INVALID,
                          "exact mode in %" PRId64 " chunks is over the limit of %" PRId64
                          " for this many tokens; give a larger key budget",
                          order->chunks, RSP_MAX_WORK / order->tiles.count);
done:
    free(merged);
    free(counts);
    return status;
}

static int64_t tile_of(const rsp_exact_order *order, int64_t key) {
    return RSP_FIRST_ABOVE(order->tiles.items, order->tiles.count, keys.end, key);
}

rsp_status rsp_exact_chunk(const rsp_exact_order *order, const rsp_needs *needs, rsp_kv_request request,
                           int64_t chunk, rsp_kv_range_list *ranges) {
    const rsp_key_tile *tiles = order->tiles.items;
    for (int64_t i = request.ranges.start; i < request.ranges.end; i++) {
        rsp_kv_range range = needs->ranges.items[i];
        for (int64_t j = tile_of(order, range.keys.start);
             j < order->tiles.count && tiles[j].keys.start < range.keys.end; j++) {
            rsp_range keys = rsp_intersect(range.keys, tiles[j].keys);
            if (tiles[j].chunk == chunk && rsp_length(keys) > 0)
                RSP_TRY(RSP_PUSH(*ranges, (rsp_kv_range){keys, range.row + keys.start - range.keys.start}));
        }
    }
    return RSP_OK;
}

typedef struct ranked_range {
    int64_t key;
    rsp_kv_range range;
} ranked_range;

/* The keys of a tile that no query sees have not come. Copies of the range behind them fill their rows. */
static rsp_status add_runs(rsp_pass *pass, rsp_kv_range range, int64_t missing) {
    int64_t length = rsp_length(range.keys);
    for (; missing > 0; missing -= length)
        RSP_TRY(RSP_PUSH(pass->runs, (rsp_range){range.row, range.row + rsp_min(missing, length)}));
    return RSP_PUSH(pass->runs, (rsp_range){range.row, range.row + length});
}

/* Parts of a tile that came from several owners become one range again. */
static rsp_status place_ranges(rsp_pass *pass, const ranked_range *sorted, rsp_kv_range_list *ranges,
                               rsp_range_list *tiles, int64_t *rows) {
    int64_t count = ranges->count;
    ranges->count = tiles->count = *rows = 0;
    for (int64_t i = 0; i < count; i++) {
        rsp_kv_range range = sorted[i].range;
        bool same_tile = i > 0 && sorted[i].key / RSP_KEY_TILE == sorted[i - 1].key / RSP_KEY_TILE;
        if (!same_tile) RSP_TRY(RSP_PUSH(*tiles, (rsp_range){*rows, *rows}));
        rsp_range *tile = &tiles->items[tiles->count - 1];
        int64_t row = tile->start + sorted[i].key % RSP_KEY_TILE;
        RSP_TRY(add_runs(pass, range, row - tile->end));
        if (same_tile && row == tile->end)
            ranges->items[ranges->count - 1].keys.end = range.keys.end;
        else
            ranges->items[ranges->count++] = (rsp_kv_range){range.keys, row};
        *rows = tile->end = row + rsp_length(range.keys);
    }
    return RSP_OK;
}

rsp_status rsp_add_ordering(rsp_pass *pass, const rsp_exact_order *order, rsp_view arrived, rsp_view *ordered,
                            rsp_kv_range_list *ranges, rsp_range_list *tiles) {
    ranked_range *sorted;
    RSP_TRY(RSP_NEW(sorted, ranges->count));
    for (int64_t i = 0; i < ranges->count; i++) {
        rsp_kv_range range = ranges->items[i];
        const rsp_key_tile *tile = &order->tiles.items[tile_of(order, range.keys.start)];
        sorted[i] = (ranked_range){tile->fold * RSP_KEY_TILE + range.keys.start - tile->keys.start, range};
    }
    rsp_sort_by_start(sorted, ranges->count, sizeof *sorted);
    int64_t first_run = pass->runs.count, rows, used = 0;
    rsp_status status = place_ranges(pass, sorted, ranges, tiles, &rows);
    free(sorted);
    RSP_TRY(status);
    *ordered =
        rsp_take_view(pass, RSP_KEYS_IN_ORDER, &used, arrived.type, rows, arrived.heads, arrived.width);
    return rsp_add_step(pass, RSP_PACK, (rsp_view[]){*ordered, arrived}, 2,
                        (rsp_range){first_run, pass->runs.count});
}
