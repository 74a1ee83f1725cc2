/* All blocks that reach into a tile share it, so short documents waste little, and in exact mode a query
 * accumulates a tile's keys at once. Only blocks with different ALiBi offsets take a pass each. */
#include "plan/work_strips.h"

#include "plan/lower.h"

/* Rows [rows) see columns [columns) where lo <= column - row <= hi. */
typedef struct band {
    rsp_range rows, columns;
    int64_t lo, hi;
} band;

typedef struct item_cut {
    rsp_strip_cutter *cutter;
    rsp_tile_shape shape;
    int64_t row, first_strip;
} item_cut;

static band band_of(const rsp_block *block, rsp_side side) {
    rsp_slice s = rsp_block_in_rows(block).slice;
    return side == RSP_QUERIES ? (band){{s.q0, s.q1}, {s.k0, s.k1}, s.lo, s.hi}
                               : (band){{s.k0, s.k1}, {s.q0, s.q1}, -s.hi, -s.lo};
}

static rsp_range columns_of(const item_cut *cut, const rsp_block *block) {
    return rsp_rows_on(block, rsp_other_side(cut->cutter->side));
}

/* The bits of a thread's word that stand for the columns before `column`. */
static uint64_t bits_before(int64_t column, int64_t thread) {
    return ((uint64_t)1 << (column / 8 * 2 + rsp_clamp(column % 8 - 2 * thread, 0, 2))) - 1;
}

static void draw_band(const item_cut *cut, band b, int64_t column, rsp_bitmap_row *bitmap) {
    for (int64_t row = b.rows.start; row < b.rows.end; row++) {
        int64_t start = rsp_max(b.columns.start, row + b.lo), end = rsp_min(b.columns.end, row + b.hi + 1);
        for (int thread = 0; thread < 4; thread++)
            bitmap[row - cut->row].words[thread] |=
                (uint32_t)(bits_before(end - column, thread) & ~bits_before(start - column, thread));
    }
}

static void draw_predicate(const item_cut *cut, const rsp_block *block, int64_t column,
                           rsp_bitmap_row *bitmap) {
    const rsp_slice *slice = &block->slice;
    rsp_side side = cut->cutter->side;
    for (int64_t key = slice->k0; key < slice->k1; key++) {
        for (uint64_t rest = rsp_block_query_bits(block, key, slice->q0); rest; rest &= rest - 1) {
            const int64_t pair[] = {block->q_row + __builtin_ctzll(rest), block->k_row + key - slice->k0};
            uint64_t x = (uint64_t)(pair[rsp_other_side(side)] - column);
            bitmap[pair[side] - cut->row].words[x / 2 % 4] |= 1U << (x / 8 * 2 + x % 2);
        }
    }
}

static rsp_status keep_bitmap(const item_cut *cut, const rsp_bitmap_row *bitmap, int32_t *first_row) {
    rsp_work_lists *lists = cut->cutter->lists;
    int64_t rows = cut->shape.rows, bytes = rows * (int64_t)sizeof *bitmap;
    int32_t *recent = &cut->cutter->recent[rsp_hash_bytes(0, bitmap, bytes) % RSP_RECENT_BITMAPS];
    if (*recent + rows > lists->bitmaps.count || memcmp(lists->bitmaps.items + *recent, bitmap, bytes) != 0) {
        if (lists->bitmaps.count + rows > INT32_MAX)
            return RSP_FAIL(RSP_UNSUPPORTED, "the mask's bitmaps take more than 32 GiB on one rank");
        RSP_TRY(RSP_RESERVE(lists->bitmaps, rows));
        *recent = (int32_t)lists->bitmaps.count;
        memcpy(lists->bitmaps.items + *recent, bitmap, bytes);
        lists->bitmaps.count += rows;
    }
    *first_row = *recent;
    return RSP_OK;
}

static rsp_status push_strip(const item_cut *cut, rsp_strip strip) {
    rsp_work_lists *lists = cut->cutter->lists;
    rsp_strip *last =
        lists->strips.count > cut->first_strip ? &lists->strips.items[lists->strips.count - 1] : NULL;
    if (last && last->bitmap == strip.bitmap && last->offset == strip.offset &&
        last->column + last->tiles * cut->shape.columns == strip.column) {
        last->tiles += strip.tiles;
        return RSP_OK;
    }
    if (lists->strips.count == INT32_MAX)
        return RSP_FAIL(RSP_UNSUPPORTED, "the mask has more than 2^31 strips of tiles on one rank");
    return RSP_PUSH(lists->strips, strip);
}

/* Adds so many tiles like the one at `column`, unless that is empty. */
static rsp_status add_strip(const item_cut *cut, const rsp_block *blocks, int64_t count, int64_t column,
                            int64_t tiles) {
    rsp_side side = cut->cutter->side;
    rsp_range columns = {column, column + cut->shape.columns};
    rsp_strip strip = {(int32_t)column, (int32_t)tiles, RSP_FULL_TILE, blocks->slice.offset};
    rsp_block part;
    int64_t pairs = 0;
    for (int64_t i = 0; i < count; i++)
        if (rsp_clip_on(&blocks[i], side, RSP_ALL_ROWS, columns, &part)) pairs += rsp_block_pairs(&part);
    if (pairs == 0) return RSP_OK;
    if (pairs == (int64_t)cut->shape.rows * cut->shape.columns) return push_strip(cut, strip);
    rsp_bitmap_row bitmap[RSP_LARGEST_TILE] = {{{0}}};
    for (int64_t i = 0; i < count; i++) {
        if (!rsp_clip_on(&blocks[i], side, RSP_ALL_ROWS, columns, &part)) continue;
        if (part.bits)
            draw_predicate(cut, &part, column, bitmap);
        else
            draw_band(cut, band_of(&part, side), column, bitmap);
    }
    RSP_TRY(keep_bitmap(cut, bitmap, &strip.bitmap));
    return push_strip(cut, strip);
}

/* The first column from `column` on in which the block's visible rows change. */
static int64_t end_of_equal_columns(const item_cut *cut, const rsp_block *block, int64_t column) {
    band b = band_of(block, cut->cutter->side);
    if (block->bits || column < rsp_max(b.columns.start, b.rows.end - 1 + b.lo)) return column;
    return rsp_min(b.columns.end, b.rows.start + b.hi + 1);
}

/* Walks over blocks that ascend by their first column. Those from `first` to `next` reach into the tile. */
static rsp_status add_group(const item_cut *cut, rsp_block *blocks, int64_t count) {
    int64_t width = cut->shape.columns, column = blocks->tile.start;
    for (int64_t first = 0, next = 0; first < count;) {
        if (first == next) {
            int64_t gap = rsp_max(columns_of(cut, &blocks[next]).start - column, 0);
            /* A tensor core's rounding depends on the column, so exact mode keeps each key in the column that
             * it has in its tile. */
            column += rsp_length(blocks[next].tile) ? gap / width * width : gap;
        }
        while (next < count && columns_of(cut, &blocks[next]).start < column + width) next++;
        int64_t end = next < count ? columns_of(cut, &blocks[next]).start : RSP_ALL_ROWS.end;
        for (int64_t i = first; i < next; i++)
            end = rsp_min(end, end_of_equal_columns(cut, &blocks[i], column));
        int64_t tiles = rsp_max((end - column) / width, 1);
        RSP_TRY(add_strip(cut, blocks + first, next - first, column, tiles));
        column += tiles * width;
        for (int64_t i = first; i < next; i++)
            if (columns_of(cut, &blocks[i]).end <= column) blocks[i] = blocks[first++];
    }
    return RSP_OK;
}

static int compare(int64_t a, int64_t b) { return (a > b) - (a < b); }

static int compare_groups(const rsp_block *a, const rsp_block *b) {
    return a->tile.start != b->tile.start ? compare(a->tile.start, b->tile.start)
                                          : compare(a->slice.offset, b->slice.offset);
}

static int compare_along_keys(const void *left, const void *right) {
    const rsp_block *a = left, *b = right;
    return compare_groups(a, b) ? compare_groups(a, b) : compare(a->k_row, b->k_row);
}

static int compare_along_queries(const void *left, const void *right) {
    const rsp_block *a = left, *b = right;
    return compare_groups(a, b) ? compare_groups(a, b) : compare(a->q_row, b->q_row);
}

rsp_status rsp_add_strips(rsp_strip_cutter *cutter, int64_t row, rsp_block *blocks, int64_t count) {
    const item_cut cut = {cutter, cutter->lists->shapes[cutter->side], row, cutter->lists->strips.count};
    qsort(blocks, (size_t)count, sizeof *blocks,
          cutter->side == RSP_QUERIES ? compare_along_keys : compare_along_queries);
    for (int64_t first = 0, end = 0; first < count; first = end) {
        while (end < count && compare_groups(&blocks[first], &blocks[end]) == 0) end++;
        RSP_TRY(add_group(&cut, blocks + first, end - first));
    }
    return RSP_OK;
}
