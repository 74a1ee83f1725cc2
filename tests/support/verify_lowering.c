/* Reads lowered forms as their kernels would, and compares them with the blocks. */
#include "support/verify.h"

static int64_t pairs_of(const rsp_block *blocks, int64_t count) {
    int64_t pairs = 0;
    for (int64_t i = 0; i < count; i++) pairs += rsp_block_pairs(&blocks[i]);
    return pairs;
}

static rsp_status read_tile(rsp_tile tile, rsp_tiling tiling, rsp_block *block) {
    rsp_window window = tile.window;
    int64_t diagonal = tile.keys.end - tile.queries.end;
    int64_t spare_keys = rsp_length(tile.keys) - rsp_length(tile.queries);
    *block = (rsp_block){.slice = {tile.queries.start, tile.queries.end, tile.keys.start, tile.keys.end,
                                   window.left < 0 ? INT64_MIN : diagonal - window.left,
                                   window.right < 0 ? INT64_MAX : diagonal + window.right, 0},
                         .q_row = tile.queries.start,
                         .k_row = tile.keys.start};
    bool full = window.left < 0 && window.right < 0;
    bool square_causal = window.left < 0 && window.right == 0 && spare_keys == 0;
    bool square_mirrored = window.left == 0 && window.right < 0 && spare_keys == 0;
    if (!rsp_block_clip(block, RSP_ALL_ROWS, RSP_ALL_ROWS, block) ||
        rsp_length(rsp_query_rows(block)) != rsp_length(tile.queries) || (!full && spare_keys < 0) ||
        (tiling == RSP_SQUARE_TILES && !full && !square_causal) ||
        (tiling == RSP_TILES_OF_FEW_WINDOWS && !full && window.right != 0 && !square_mirrored))
        return RSP_FAIL(RSP_INVALID,
                        "the tile at rows %" PRId64 " and %" PRId64 " has a shape that kernels refuse",
                        tile.queries.start, tile.keys.start);
    return RSP_OK;
}

static rsp_status compare_tiles(const rsp_block *blocks, int64_t count, const rsp_block *tiles,
                                int64_t tile_count) {
    RSP_TRY(rsp_check_disjoint(tiles, tile_count));
    int64_t shared = 0, pairs = pairs_of(blocks, count);
    for (int64_t i = 0; i < count; i++) {
        rsp_range near = rsp_blocks_near(tiles, tile_count, rsp_query_rows(&blocks[i]));
        rsp_block both;
        for (int64_t j = near.start; j < near.end; j++)
            if (rsp_block_within(&tiles[j], rsp_block_in_rows(&blocks[i]).slice, &both))
                shared += rsp_block_pairs(&both);
    }
    if (shared == pairs && pairs_of(tiles, tile_count) == pairs) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "the tiles have %" PRId64 " pairs, and %" PRId64 " of the blocks' %" PRId64,
                    pairs_of(tiles, tile_count), shared, pairs);
}

rsp_status rsp_verify_tiles(const rsp_block *blocks, int64_t count, rsp_tiling tiling,
                            const rsp_tile_list *tiles) {
    rsp_block *read;
    rsp_status status;
    RSP_TRY(RSP_NEW(read, tiles->count));
    for (int64_t i = 0; i < tiles->count; i++) RSP_TRY_OR_DONE(read_tile(tiles->items[i], tiling, &read[i]));
    rsp_blocks_sort(read, tiles->count);
    status = compare_tiles(blocks, count, read, tiles->count);
done:
    free(read);
    return status;
}

static const uint64_t *bitmap_of(const rsp_grid *grid, int64_t cell) {
    return grid->bitmaps.items + (int64_t)grid->cells[cell] * RSP_CELL_WORDS;
}

/* Whether the grid has the block's pairs in the 64 rows from `first`. */
static bool grid_has(const rsp_grid *grid, const rsp_block *block, int64_t first) {
    for (int64_t row = block->k_row; row < rsp_key_rows(block).end; row++) {
        const uint64_t *bitmap = bitmap_of(grid, first / RSP_CELL * grid->width + row / RSP_CELL);
        int64_t key = block->slice.k0 + row - block->k_row;
        uint64_t viewers = rsp_block_query_bits(block, key, block->slice.q0 + first - block->q_row);
        if (grid->key_indices[row] != key ||
            viewers & ~bitmap[(row % RSP_CELL * RSP_CELL + first % RSP_CELL) / 64])
            return false;
    }
    return true;
}

rsp_status rsp_verify_grid(const rsp_block *blocks, int64_t count, const rsp_grid *grid) {
    for (const rsp_block *block = blocks; block < blocks + count; block++)
        for (int64_t row = block->q_row; row < rsp_query_rows(block).end; row++)
            if (grid->query_indices[row] != block->slice.q0 + row - block->q_row ||
                ((row == block->q_row || row % 64 == 0) && !grid_has(grid, block, row / 64 * 64)))
                return RSP_FAIL(RSP_INVALID, "the grid lacks a pair or an index near row %" PRId64, row);
    int64_t pairs = 0;
    for (int64_t cell = 0; cell < grid->height * grid->width; cell++)
        for (int word = 0; word < RSP_CELL_WORDS; word++)
            pairs += __builtin_popcountll(bitmap_of(grid, cell)[word]);
    return pairs == pairs_of(blocks, count)
               ? RSP_OK
               : RSP_FAIL(RSP_INVALID, "the grid has %" PRId64 " pairs, and the blocks %" PRId64, pairs,
                          pairs_of(blocks, count));
}

/* A grid grows with the square of the rows, so larger stages are checked as tiles alone, if they have any. */
enum { MOST_CHECKED_CELLS = 1 << 10 };

rsp_status rsp_verify_lowering(const rsp_block *blocks, int64_t count, int64_t queries, int64_t keys) {
    rsp_mask_complexity complexity = rsp_complexity_of(blocks, count);
    rsp_tile_list tiles = {0};
    rsp_grid grid = {0};
    rsp_status status = RSP_OK;
    for (rsp_tiling tiling = 0; tiling < RSP_TILINGS; tiling++) {
        if (complexity > rsp_most_for_tiles(tiling)) continue;
        tiles.count = 0;
        RSP_TRY_OR_DONE(rsp_lower_to_tiles(blocks, count, tiling, &tiles));
        RSP_TRY_OR_DONE(rsp_verify_tiles(blocks, count, tiling, &tiles));
    }
    if (complexity != RSP_PREDICATE && queries / RSP_CELL * (keys / RSP_CELL) > MOST_CHECKED_CELLS) goto done;
    RSP_TRY_OR_DONE(rsp_lower_to_grid(blocks, count, queries, keys, &grid));
    status = rsp_verify_grid(blocks, count, &grid);
done:
    free(tiles.items);
    rsp_grid_free(&grid);
    return status;
}
