/* Blocks are drawn into a row of cells at a time. A cell that ends up neither empty nor full keeps its
 * bitmap. */
#include <string.h>

#include "plan/lower.h"

typedef struct canvas {
    uint64_t words[RSP_CELL_WORDS];
    int64_t pairs;
} canvas;

static rsp_range cell_rows(int64_t cell) { return (rsp_range){cell * RSP_CELL, (cell + 1) * RSP_CELL}; }

/* `part` lies in the cell. If it fills it, nobody reads the words. */
static void draw(const rsp_block *part, int64_t first_row, canvas *cell) {
    int64_t pairs = rsp_block_pairs(part), first = part->slice.q0 - (part->q_row - first_row);
    cell->pairs += pairs;
    for (int64_t key = part->slice.k0; key < part->slice.k1 && pairs < (int64_t)RSP_CELL * RSP_CELL; key++) {
        uint64_t *words = &cell->words[(part->k_row + key - part->slice.k0) % RSP_CELL * (RSP_CELL / 64)];
        for (int64_t word = 0; word < RSP_CELL / 64; word++)
            words[word] |= rsp_block_query_bits(part, key, first + 64 * word);
    }
}

static rsp_status keep(canvas *cell, rsp_grid *grid, int32_t *number) {
    int64_t pairs = cell->pairs;
    *number = pairs == 0 ? RSP_EMPTY_CELL : RSP_FULL_CELL;
    if (pairs > 0 && pairs < (int64_t)RSP_CELL * RSP_CELL) {
        *number = (int32_t)(grid->bitmaps.count / RSP_CELL_WORDS);
        for (int word = 0; word < RSP_CELL_WORDS; word++) RSP_TRY(RSP_PUSH(grid->bitmaps, cell->words[word]));
    }
    if (pairs > 0) memset(cell, 0, sizeof *cell);
    return RSP_OK;
}

static rsp_status add_rows(const rsp_block *blocks, int64_t count, canvas *row, rsp_grid *grid) {
    for (int word = 0; word < 2 * RSP_CELL_WORDS; word++)
        RSP_TRY(RSP_PUSH(grid->bitmaps, word / RSP_CELL_WORDS == RSP_FULL_CELL ? UINT64_MAX : 0));
    for (int64_t y = 0; y < grid->height; y++) {
        rsp_range near = rsp_blocks_near(blocks, count, cell_rows(y));
        for (int64_t i = near.start; i < near.end; i++) {
            rsp_block strip, part;
            if (!rsp_block_clip(&blocks[i], cell_rows(y), RSP_ALL_ROWS, &strip)) continue;
            for (int64_t x = strip.k_row / RSP_CELL; x * RSP_CELL < rsp_key_rows(&strip).end; x++)
                if (rsp_block_clip(&strip, RSP_ALL_ROWS, cell_rows(x), &part))
                    draw(&part, y * RSP_CELL, &row[x]);
        }
        for (int64_t x = 0; x < grid->width; x++)
            RSP_TRY(keep(&row[x], grid, &grid->cells[y * grid->width + x]));
    }
    return RSP_OK;
}

rsp_status rsp_lower_to_grid(const rsp_block *blocks, int64_t count, int64_t queries, int64_t keys,
                             rsp_grid *grid) {
    grid->height = rsp_divide_up(queries, RSP_CELL), grid->width = rsp_divide_up(keys, RSP_CELL);
    RSP_TRY(RSP_NEW(grid->cells, grid->height * grid->width));
    RSP_TRY(RSP_NEW(grid->query_indices, queries));
    RSP_TRY(RSP_NEW(grid->key_indices, keys));
    for (const rsp_block *block = blocks; block < blocks + count; block++) {
        rsp_slice s = block->slice;
        for (int64_t query = s.q0; query < s.q1; query++)
            grid->query_indices[block->q_row + query - s.q0] = query;
        for (int64_t key = s.k0; key < s.k1; key++) grid->key_indices[block->k_row + key - s.k0] = key;
    }
    canvas *row;
    RSP_TRY(RSP_NEW(row, grid->width));
    rsp_status status = add_rows(blocks, count, row, grid);
    free(row);
    return status;
}

void rsp_grid_free(rsp_grid *grid) {
    free(grid->cells);
    free(grid->bitmaps.items);
    free(grid->query_indices);
    free(grid->key_indices);
}
