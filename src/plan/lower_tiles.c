/* Blocks become tiles in three steps: neighbours in memory are joined, shapes that kernels refuse are cut,
 * and tiles are grouped under as few windows as possible. A tight block is already a FlashAttention window in
 * which every query sees a key. */
#include "plan/lower.h"

static bool cut_left(const rsp_slice *s) { return s->lo > s->k0 - (s->q1 - 1); }
static bool cut_right(const rsp_slice *s) { return s->hi < s->k1 - 1 - s->q0; }

rsp_mask_complexity rsp_complexity_of(const rsp_block *blocks, int64_t count) {
    rsp_mask_complexity complexity = count > 1 ? RSP_MANY_BLOCKS : RSP_ONE_BLOCK;
    for (int64_t i = 0; i < count; i++) {
        if (blocks[i].bits) return RSP_PREDICATE;
        if (cut_left(&blocks[i].slice)) complexity = RSP_WINDOWS;
    }
    return complexity;
}

/* Two disjoint blocks can be replaced by the slice around them if that adds no pair. Joining never gives a
 * window to a mask that had none. */
static bool join(rsp_block *block, const rsp_block *other) {
    const rsp_slice *a = &block->slice, *b = &other->slice;
    rsp_slice s = {rsp_min(a->q0, b->q0),
                   rsp_max(a->q1, b->q1),
                   rsp_min(a->k0, b->k0),
                   rsp_max(a->k1, b->k1),
                   rsp_min(a->lo, b->lo),
                   rsp_max(a->hi, b->hi),
                   0};
    rsp_block hull = {.slice = s, .q_row = s.q0, .k_row = s.k0};
    if (rsp_block_pairs(&hull) != rsp_block_pairs(block) + rsp_block_pairs(other)) return false;
    if (cut_left(&s) && !cut_left(a) && !cut_left(b)) return false;
    *block = hull;
    return true;
}

static rsp_status add_joined(const rsp_block *blocks, int64_t count, rsp_block_list *joined) {
    for (int64_t i = 0; i < count; i++) {
        rsp_block block = rsp_block_in_rows(&blocks[i]);
        while (joined->count > 0 && join(&block, &joined->items[joined->count - 1])) joined->count--;
        RSP_TRY(RSP_PUSH(*joined, block));
    }
    return RSP_OK;
}

static rsp_status add_tile(const rsp_block *block, rsp_range queries, rsp_range keys, rsp_tile_list *tiles) {
    rsp_block part;
    if (!rsp_block_clip(block, queries, keys, &part)) return RSP_OK;
    const rsp_slice *s = &part.slice;
    int64_t diagonal = s->k1 - s->q1;
    rsp_window window = {cut_left(s) ? diagonal - s->lo : -1, cut_right(s) ? s->hi - diagonal : -1};
    return RSP_PUSH(*tiles, (rsp_tile){rsp_query_rows(&part), rsp_key_rows(&part), window});
}

/* From the top: the queries on the right edge, those that see all keys, and those on the left edge. */
static rsp_status add_cut(const rsp_block *block, rsp_tiling tiling, rsp_tile_list *tiles) {
    const rsp_slice *s = &block->slice;
    if (tiling == RSP_RAGGED_TILES && s->q1 - s->q0 <= s->k1 - s->k0)
        return add_tile(block, RSP_ALL_ROWS, RSP_ALL_ROWS, tiles);
    int64_t middle = cut_right(s) ? rsp_min(s->k1 - s->hi, s->q1) : s->q0;
    int64_t bottom = cut_left(s) ? rsp_max(s->k0 - s->lo, middle) : s->q1;
    int64_t corner = tiling == RSP_SQUARE_TILES ? s->q0 + s->hi : s->k0;
    int64_t tip = tiling == RSP_TILES_OF_FEW_WINDOWS ? s->q1 + s->lo : s->k1;
    RSP_TRY(add_tile(block, (rsp_range){s->q0, middle}, (rsp_range){s->k0, corner}, tiles));
    RSP_TRY(add_tile(block, (rsp_range){s->q0, middle}, (rsp_range){corner, s->k1}, tiles));
    RSP_TRY(add_tile(block, (rsp_range){middle, bottom}, RSP_ALL_ROWS, tiles));
    RSP_TRY(add_tile(block, (rsp_range){bottom, s->q1}, (rsp_range){s->k0, tip}, tiles));
    return add_tile(block, (rsp_range){bottom, s->q1}, (rsp_range){tip, s->k1}, tiles);
}

static bool side_fits(int64_t own, int64_t shared, int64_t length) {
    return own == shared || (own < 0 && shared >= length - 1);
}

static bool fits(const rsp_tile *tile, rsp_window window) {
    int64_t queries = rsp_length(tile->queries), keys = rsp_length(tile->keys);
    return (queries <= keys || (window.left < 0 && window.right < 0)) &&
           side_fits(tile->window.left, window.left, keys) &&
           side_fits(tile->window.right, window.right, queries);
}

static int bounds_of(rsp_window window) { return (window.left >= 0) + (window.right >= 0); }

static int compare_tiles(const void *left, const void *right) {
    const rsp_tile *a = left, *b = right;
    const int64_t differences[] = {a->window.left - b->window.left, a->window.right - b->window.right,
                                   a->queries.start - b->queries.start, a->keys.start - b->keys.start};
    for (int64_t i = 0; i < RSP_COUNT(differences); i++)
        if (differences[i]) return differences[i] < 0 ? -1 : 1;
    return 0;
}

/* Tiles that are bounded on more sides choose the windows first, since a short tile without a bound may fit
 * under one of those. */
static rsp_status share_windows(rsp_tile_list *tiles) {
    RSP_LIST(rsp_window) windows = {0};
    rsp_status status = RSP_OK;
    for (int bounds = 2; bounds >= 0; bounds--) {
        for (int64_t i = 0; i < tiles->count; i++) {
            rsp_tile *tile = &tiles->items[i];
            if (bounds_of(tile->window) != bounds) continue;
            int64_t known = 0;
            while (known < windows.count && !fits(tile, windows.items[known])) known++;
            if (known == windows.count) RSP_TRY_OR_DONE(RSP_PUSH(windows, tile->window));
            tile->window = windows.items[known];
        }
    }
    if (tiles->count > 1) qsort(tiles->items, (size_t)tiles->count, sizeof *tiles->items, compare_tiles);
done:
    free(windows.items);
    return status;
}

rsp_status rsp_lower_to_tiles(const rsp_block *blocks, int64_t count, rsp_tiling tiling,
                              rsp_tile_list *tiles) {
    if (rsp_complexity_of(blocks, count) > rsp_most_for_tiles(tiling))
        return RSP_FAIL(RSP_UNSUPPORTED, "these blocks do not form such tiles");
    rsp_block_list joined = {0};
    rsp_status status = add_joined(blocks, count, &joined);
    for (int64_t i = 0; status == RSP_OK && i < joined.count; i++)
        status = add_cut(&joined.items[i], tiling, tiles);
    free(joined.items);
    return status == RSP_OK && tiling != RSP_SQUARE_TILES ? share_windows(tiles) : status;
}
