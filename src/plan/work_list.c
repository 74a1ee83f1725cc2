/* Finds a pass's launches, and cuts each side's rows into items. */
#include "plan/work_list.h"

#include "plan/work_strips.h"

typedef struct listed_block {
    int64_t row; /* its first on the side that is being cut */
    const rsp_block *block;
} listed_block;

typedef struct costed_item {
    int64_t order, tiles;
    rsp_item item;
} costed_item;

typedef struct builder {
    const rsp_pass *pass;
    rsp_work_lists *lists;
    rsp_strip_cutter cutters[RSP_SIDES];
    RSP_LIST(listed_block) sorted; /* the launch's blocks */
    rsp_block_list parts;          /* of those, in one item */
    RSP_LIST(costed_item) items;
} builder;

static rsp_status sort_blocks(builder *b, const rsp_launch *launch, rsp_side side) {
    const rsp_step *steps = b->pass->steps.items;
    b->sorted.count = 0;
    for (int64_t i = steps[launch->steps.start].items.start; i < steps[launch->steps.end - 1].items.end;
         i++) {
        const rsp_block *block = &b->pass->blocks.items[i];
        RSP_TRY(RSP_PUSH(b->sorted, (listed_block){rsp_rows_on(block, side).start, block}));
    }
    rsp_sort_by_start(b->sorted.items, b->sorted.count, sizeof *b->sorted.items);
    return RSP_OK;
}

/* All launches share the queries' indices. */
static rsp_status add_indices(builder *b, rsp_launch *launch, rsp_side side) {
    rsp_work_lists *lists = b->lists;
    if (side == RSP_KEYS || lists->launches.count == 0) {
        const rsp_view *views = b->pass->views.items + b->pass->steps.items[launch->steps.start].views.start;
        int64_t count = views[side].tokens + RSP_LARGEST_TILE;
        RSP_TRY(RSP_RESERVE(lists->indices, count));
        launch->first_index[side] = lists->indices.count;
        memset(lists->indices.items + lists->indices.count, 0, (size_t)count * sizeof(int32_t));
        lists->indices.count += count;
    }
    int32_t *indices = lists->indices.items + launch->first_index[side];
    for (int64_t i = 0, row = 0; i < b->sorted.count; i++) {
        const rsp_block *block = b->sorted.items[i].block;
        rsp_range rows = rsp_rows_on(block, side);
        int64_t shift = (side == RSP_QUERIES ? block->slice.q0 : block->slice.k0) - rows.start;
        for (row = rsp_max(row, rows.start); row < rows.end; row++) indices[row] = (int32_t)(row + shift);
    }
    return RSP_OK;
}

/* An item takes as many rows as it may, but ends before a document that it would cut in two. A document
 * starts with a block whose rows and columns both lie behind those of all before it. */
static int64_t end_of_item(const builder *b, rsp_side side, int64_t first, int64_t row) {
    int64_t limit = row + b->lists->shapes[side].rows, end = limit, last_row = row, last_column = 0;
    for (int64_t i = first; i < b->sorted.count && b->sorted.items[i].row < limit; i++) {
        const rsp_block *block = b->sorted.items[i].block;
        rsp_range rows = rsp_rows_on(block, side), columns = rsp_rows_on(block, rsp_other_side(side));
        if (i > first && rows.start >= last_row && rows.start > row && columns.start >= last_column)
            end = last_row;
        last_row = rsp_max(last_row, rows.end), last_column = rsp_max(last_column, columns.end);
    }
    return last_row <= limit ? last_row : end;
}

static rsp_status add_item(builder *b, rsp_side side, rsp_range rows) {
    rsp_work_lists *lists = b->lists;
    int64_t first_strip = lists->strips.count, tiles = 0;
    RSP_TRY(rsp_add_strips(&b->cutters[side], rows.start, b->parts.items, b->parts.count));
    for (int64_t i = first_strip; i < lists->strips.count; i++) tiles += lists->strips.items[i].tiles;
    rsp_item item = {(int32_t)rows.start, (int32_t)rsp_length(rows), (int32_t)first_strip,
                     (int32_t)lists->strips.count};
    return tiles > 0 ? RSP_PUSH(b->items, (costed_item){rows.start - tiles * RSP_MAX_TOKENS, tiles, item})
                     : RSP_OK;
}

/* Sweeps down the rows. Blocks before `first` have ended, and those from `next` on have not begun. */
static rsp_status cut_items(builder *b, rsp_side side) {
    listed_block *sorted = b->sorted.items;
    b->items.count = 0;
    for (int64_t first = 0, next = 0, row = 0; first < b->sorted.count;) {
        if (first == next) row = sorted[next].row;
        rsp_range rows = {row, end_of_item(b, side, first, row)};
        while (next < b->sorted.count && sorted[next].row < rows.end) next++;
        b->parts.count = 0;
        for (int64_t i = first; i < next; i++) {
            rsp_block part;
            if (rsp_clip_on(sorted[i].block, side, rows, RSP_ALL_ROWS, &part))
                RSP_TRY(RSP_PUSH(b->parts, part));
            if (rsp_rows_on(sorted[i].block, side).end <= rows.end) sorted[i] = sorted[first++];
        }
        RSP_TRY(add_item(b, side, rows));
        row = rows.end;
    }
    rsp_sort_by_start(b->items.items, b->items.count, sizeof *b->items.items);
    return RSP_OK;
}

static rsp_status add_launch(builder *b, rsp_launch launch) {
    rsp_work_lists *lists = b->lists;
    for (rsp_side side = RSP_QUERIES; side < RSP_SIDES; side++) {
        RSP_TRY(sort_blocks(b, &launch, side));
        RSP_TRY(add_indices(b, &launch, side));
        if (lists->shapes[side].rows == 0) continue;
        RSP_TRY(cut_items(b, side));
        launch.items[side] = (rsp_range){lists->items.count, lists->items.count + b->items.count};
        launch.tiles = launch.most_tiles = 0;
        for (int64_t i = 0; i < b->items.count; i++) {
            RSP_TRY(RSP_PUSH(lists->items, b->items.items[i].item));
            launch.tiles += b->items.items[i].tiles;
            launch.most_tiles = rsp_max(launch.most_tiles, b->items.items[i].tiles);
        }
    }
    return RSP_PUSH(lists->launches, launch);
}

static bool continues_a_stage(const rsp_pass *pass, int64_t step) {
    return step < pass->steps.count && pass->steps.items[step].kind == RSP_ATTEND &&
           rsp_length(pass->blocks.items[pass->steps.items[step].items.start].tile) > 0;
}

static rsp_status mark_visits(rsp_work_lists *lists, int64_t queries) {
    RSP_TRY(RSP_RESERVE(lists->visits, queries));
    rsp_visits *visits = lists->visits.items;
    while (lists->visits.count < queries)
        visits[lists->visits.count++] = (rsp_visits){RSP_NEVER_VISITED, RSP_NEVER_VISITED};
    for (int32_t launch = 0; launch < lists->launches.count; launch++) {
        rsp_range items = lists->launches.items[launch].items[RSP_QUERIES];
        for (const rsp_item *item = lists->items.items + items.start; item < lists->items.items + items.end;
             item++) {
            for (int64_t row = item->row; row < item->row + item->rows; row++) {
                if (visits[row].first == RSP_NEVER_VISITED) visits[row].first = launch;
                visits[row].last = launch;
            }
        }
    }
    for (int64_t row = 0; row < queries; row++)
        lists->has_unvisited_queries |= visits[row].first == RSP_NEVER_VISITED;
    return RSP_OK;
}

/* Exchanges end in order, so none is under way once any transfer of the latest has been waited for. */
static rsp_status add_launches(builder *b) {
    const rsp_pass *pass = b->pass;
    int64_t latest_exchange = -1, awaited = 0;
    for (int64_t index = 0, end; index < pass->steps.count; index = end) {
        const rsp_step *step = &pass->steps.items[index];
        end = index + 1;
        if (step->kind == RSP_LAUNCH) latest_exchange = step->items.start;
        if (step->kind == RSP_WAIT) awaited = rsp_max(awaited, step->items.end);
        if (step->kind == RSP_FINISH)
            RSP_TRY(mark_visits(b->lists, pass->views.items[step->views.start].tokens));
        if (step->kind != RSP_ATTEND) continue;
        while (continues_a_stage(pass, end)) end++;
        RSP_TRY(add_launch(b, (rsp_launch){{index, end}, .overlaps_transfers = awaited <= latest_exchange}));
    }
    return RSP_OK;
}

rsp_status rsp_work_lists_create(const rsp_pass *pass, const rsp_tile_shape shapes[RSP_SIDES],
                                 rsp_work_lists *lists) {
    memcpy(lists->shapes, shapes, sizeof lists->shapes);
    builder b = {pass, lists, .cutters = {{lists, RSP_QUERIES, {0}}, {lists, RSP_KEYS, {0}}}};
    rsp_status status = add_launches(&b);
    free(b.sorted.items);
    free(b.parts.items);
    free(b.items.items);
    return status;
}

void rsp_work_lists_free(rsp_work_lists *lists) {
    free(lists->launches.items);
    free(lists->items.items);
    free(lists->strips.items);
    free(lists->bitmaps.items);
    free(lists->indices.items);
    free(lists->visits.items);
}
