/* Reads work lists as a kernel would, and holds them against the pass's blocks. */
#include "support/verify.h"

/* Sums over pairs. A pair that is missing, doubled or in another place changes one of them. */
typedef struct census {
    uint64_t pairs, of_rows, of_indices;
} census;

static uint64_t weight(int64_t number, int kind) { return rsp_hash((uint64_t)kind, (uint64_t)number) | 1; }

/* One side's rows, with running sums of their weights, so that a run of pairs costs as much as one pair. */
typedef struct side_sums {
    const int32_t *indices;
    int64_t rows;
    census *before;
} side_sums;

static rsp_status sum_side(side_sums *s, int side) {
    RSP_TRY(RSP_NEW(s->before, s->rows + 1));
    for (int64_t row = 0; row < s->rows; row++)
        s->before[row + 1] = (census){(uint64_t)row + 1, s->before[row].of_rows + weight(row, side),
                                      s->before[row].of_indices + weight(s->indices[row], side)};
    return RSP_OK;
}

static void count(census *c, const side_sums *own, int64_t row, const side_sums *other, rsp_range columns,
                  int64_t offset) {
    const census *a = own->before + row, *first = other->before + columns.start,
                 *end = other->before + columns.end;
    c->pairs += end->pairs - first->pairs;
    c->of_rows += (a[1].of_rows - a->of_rows) * (end->of_rows - first->of_rows);
    c->of_indices +=
        (a[1].of_indices - a->of_indices) * (end->of_indices - first->of_indices) * weight(offset, 2);
}

static rsp_status count_block(census *c, const side_sums *sides, const rsp_block *b) {
    const rsp_slice *s = &b->slice;
    int64_t shift = b->k_row - s->k0;
    for (int64_t key = s->k0; key < s->k1; key++)
        if (sides[RSP_KEYS].indices[key + shift] != key)
            return RSP_FAIL(RSP_INVALID, "a key has a wrong index");
    for (int64_t query = s->q0, row = b->q_row; query < s->q1; query++, row++) {
        if (sides[RSP_QUERIES].indices[row] != query)
            return RSP_FAIL(RSP_INVALID, "a query has a wrong index");
        rsp_range keys = {rsp_max(s->k0, query + s->lo), rsp_min(s->k1, query + s->hi + 1)};
        if (!b->bits)
            count(c, sides, row, sides + 1, (rsp_range){keys.start + shift, keys.end + shift}, s->offset);
        for (int64_t key = keys.start; b->bits && key < keys.end; key++)
            if (b->bits[key - s->k0] >> query % 64 & 1)
                count(c, sides, row, sides + 1, (rsp_range){key + shift, key + shift + 1}, s->offset);
    }
    return RSP_OK;
}

static bool is_set(const rsp_work_lists *lists, rsp_strip strip, int64_t row, int64_t column) {
    if (strip.bitmap == RSP_FULL_TILE) return true;
    return lists->bitmaps.items[strip.bitmap + row].words[column % 8 / 2] >> (column / 8 * 2 + column % 2) &
           1;
}

/* Over all rows that a thread block has, since it looks at no item's number of rows before it stores. */
static rsp_status count_strip(census *c, const rsp_work_lists *lists, const side_sums *sides, int side,
                              rsp_item item, rsp_strip strip) {
    rsp_tile_shape shape = lists->shapes[side];
    const side_sums *own = &sides[side], *other = &sides[!side];
    int64_t last_tile = strip.column + (int64_t)(strip.tiles - 1) * shape.columns;
    if (strip.tiles < 1 || strip.column < 0 || last_tile >= other->rows)
        return RSP_FAIL(RSP_INVALID, "a strip has a tile outside its array");
    for (int64_t row = 0; row < shape.rows; row++) {
        for (int64_t start = 0, end; start < shape.columns; start = end + 1) {
            end = strip.bitmap == RSP_FULL_TILE ? shape.columns : start;
            while (end < shape.columns && is_set(lists, strip, row, end)) end++;
            if (end == start) continue;
            if (row >= item.rows || last_tile + end > other->rows)
                return RSP_FAIL(RSP_INVALID, "a tile has a pair outside its item or its array");
            for (int64_t tile = strip.column; tile <= last_tile; tile += shape.columns)
                count(c, own, item.row + row, other, (rsp_range){tile + start, tile + end}, strip.offset);
        }
    }
    return RSP_OK;
}

static rsp_status count_items(census *c, const rsp_work_lists *lists, const rsp_launch *launch,
                              const side_sums *sides, int side, bool *owned) {
    for (int64_t i = launch->items[side].start, most_tiles = INT64_MAX; i < launch->items[side].end; i++) {
        rsp_item item = lists->items.items[i];
        if (item.row < 0 || item.rows < 1 || item.rows > lists->shapes[side].rows ||
            item.row + item.rows > sides[side].rows || item.first_strip >= item.end_strip)
            return RSP_FAIL(RSP_INVALID, "an item is empty, too large, or outside its array");
        for (int64_t row = item.row; row < item.row + item.rows; owned[row++] = true)
            if (owned[row]) return RSP_FAIL(RSP_INVALID, "two items share row %" PRId64, row);
        int64_t tiles = 0;
        for (int64_t j = item.first_strip; j < item.end_strip; tiles += lists->strips.items[j++].tiles)
            RSP_TRY(count_strip(c, lists, sides, side, item, lists->strips.items[j]));
        if (tiles > most_tiles) return RSP_FAIL(RSP_INVALID, "an item follows a cheaper one");
        most_tiles = tiles;
    }
    return RSP_OK;
}

static rsp_status check_launch(const rsp_pass *pass, const rsp_work_lists *lists, const rsp_launch *launch) {
    const rsp_view *views = pass->views.items + pass->steps.items[launch->steps.start].views.start;
    side_sums sides[RSP_SIDES] = {{0}};
    bool *owned[RSP_SIDES] = {0};
    census want = {0};
    rsp_status status;
    for (int side = 0; side < RSP_SIDES; side++) {
        sides[side] = (side_sums){lists->indices.items + launch->first_index[side], views[side].tokens, NULL};
        RSP_TRY_OR_DONE(sum_side(&sides[side], side));
        RSP_TRY_OR_DONE(RSP_NEW(owned[side], views[side].tokens));
    }
    for (int64_t step = launch->steps.start; step < launch->steps.end; step++)
        for (int64_t i = pass->steps.items[step].items.start; i < pass->steps.items[step].items.end; i++)
            RSP_TRY_OR_DONE(count_block(&want, sides, &pass->blocks.items[i]));
    for (int side = 0; side < RSP_SIDES && status == RSP_OK; side++) {
        census got = {0};
        if (lists->shapes[side].rows == 0) continue;
        RSP_TRY_OR_DONE(count_items(&got, lists, launch, sides, side, owned[side]));
        if (memcmp(&got, &want, sizeof got) != 0)
            status = RSP_FAIL(RSP_INVALID, "a work list's %" PRIu64 " pairs are not its stage's %" PRIu64,
                              got.pairs, want.pairs);
    }
done:
    for (int side = 0; side < RSP_SIDES; side++) free(sides[side].before), free(owned[side]);
    return status;
}

/* A query's launches must start with its first, and none may follow its last. */
static rsp_status check_visits(const rsp_work_lists *lists, int64_t queries) {
    if (lists->visits.count != queries) return RSP_FAIL(RSP_INVALID, "not all queries have visits");
    int64_t firsts = 0, lasts = 0, unvisited = 0;
    for (int64_t launch = 0; launch < lists->launches.count; launch++) {
        rsp_range items = lists->launches.items[launch].items[RSP_QUERIES];
        for (const rsp_item *item = lists->items.items + items.start; item < lists->items.items + items.end;
             item++) {
            for (int64_t row = item->row; row < item->row + item->rows; row++) {
                rsp_visits visits = lists->visits.items[row];
                if (visits.first > launch || visits.last < launch)
                    return RSP_FAIL(RSP_INVALID, "a query has a launch outside its visits");
                firsts += visits.first == launch, lasts += visits.last == launch;
            }
        }
    }
    for (int64_t row = 0; row < queries; row++)
        unvisited += lists->visits.items[row].first == RSP_NEVER_VISITED;
    return firsts == lasts && firsts + unvisited == queries && lists->has_unvisited_queries == (unvisited > 0)
               ? RSP_OK
               : RSP_FAIL(RSP_INVALID, "a query's visits name a launch that lacks it");
}

static bool has_an_exchange_under_way(const rsp_pass *pass, int64_t before) {
    const rsp_step *steps = pass->steps.items;
    int64_t latest = before - 1;
    while (latest >= 0 && steps[latest].kind != RSP_LAUNCH) latest--;
    for (int64_t i = latest + 1; latest >= 0 && i < before; i++)
        if (steps[i].kind == RSP_WAIT && rsp_length(rsp_intersect(steps[i].items, steps[latest].items)))
            return false;
    return latest >= 0;
}

rsp_status rsp_verify_work_lists(const rsp_pass *pass, const rsp_work_lists *lists) {
    int64_t next = 0;
    for (int64_t index = 0; index < pass->steps.count; index++) {
        const rsp_step *step = &pass->steps.items[index];
        if (step->kind == RSP_FINISH)
            RSP_TRY(check_visits(lists, pass->views.items[step->views.start].tokens));
        if (step->kind != RSP_ATTEND) continue;
        if (next == lists->launches.count || lists->launches.items[next].steps.start != index)
            return RSP_FAIL(RSP_INVALID, "step %" PRId64 " has no launch", index);
        const rsp_launch *launch = &lists->launches.items[next++];
        if (launch->overlaps_transfers != has_an_exchange_under_way(pass, index))
            return RSP_FAIL(RSP_INVALID, "step %" PRId64 " is wrong about the transfers beside it", index);
        RSP_TRY(check_launch(pass, lists, launch));
        index = launch->steps.end - 1;
    }
    return next == lists->launches.count ? RSP_OK : RSP_FAIL(RSP_INVALID, "a launch has no step");
}
