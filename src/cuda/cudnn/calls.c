/* A step's tiles become cuDNN calls. A plan takes a second to build, so there must be few: sizes are rounded
 * up to buckets, and masks are full, causal, or causal under the mask's one window. */
#include "cuda/cudnn/lowered.h"
#include "cuda/cudnn/support.h"
#include "plan/lower.h"

enum {
    FEWEST_ROWS = 128,
    FEWEST_RAGGED_ROWS = 1024,
    ROW_STEP = 16384, /* buckets double up to this, and then grow by it */
    FEWEST_RAGGED_TILES = 32,
    SHORT_TILE = 4096, /* the least bucket for a ragged call's longest tile */
    MOST_TILES = 8192, /* the batch is a dimension of the grid */
    OVERHANG = 256,    /* a kernel may read to the end of its block of rows, and 0 times NaN is NaN */
    ALWAYS_STAGED = 8192,
};

typedef struct entry {
    rsp_tile tile;
    bool backwards;
    int64_t buckets[2]; /* of its queries and keys if tiles are padded to one size, or else 0 */
} entry;

static int64_t bucket(int64_t count, int64_t least) {
    int64_t size = least;
    while (size < count && size < ROW_STEP) size *= 2;
    return size < count ? rsp_round_up(count, ROW_STEP) : size;
}

static rsp_range side_of(const entry *e, bool keys) { return keys ? e->tile.keys : e->tile.queries; }

static entry entry_for(rsp_tile tile, bool ragged) {
    entry e = {.tile = tile, .backwards = tile.window.left == 0 && tile.window.right < 0};
    if (e.backwards) e.tile.window = (rsp_window){-1, 0};
    for (int keys = 0; keys < 2 && !ragged; keys++)
        e.buckets[keys] = bucket(rsp_length(side_of(&e, keys)), FEWEST_ROWS);
    return e;
}

static int first_difference(const int64_t *differences, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (differences[i]) return differences[i] < 0 ? -1 : 1;
    return 0;
}

/* 0 if they can share a call. */
static int compare_kinds(const entry *a, const entry *b) {
    const int64_t differences[] = {a->tile.window.left - b->tile.window.left,
                                   a->tile.window.right - b->tile.window.right, a->buckets[0] - b->buckets[0],
                                   a->buckets[1] - b->buckets[1]};
    return first_difference(differences, RSP_COUNT(differences));
}

static int compare_entries(const void *left, const void *right) {
    const entry *a = left, *b = right;
    const int64_t differences[] = {compare_kinds(a, b), a->tile.queries.start - b->tile.queries.start,
                                   a->tile.keys.start - b->tile.keys.start, a->backwards - b->backwards};
    return first_difference(differences, RSP_COUNT(differences));
}

/* How many entries the next call takes. Tiles may share rows, and a call copies them once for each tile, so
 * this limits its memory. */
static int64_t count_for_call(const entry *entries, int64_t count, int64_t most_rows) {
    int64_t taken = 0;
    for (int64_t rows = 0; taken < rsp_min(count, MOST_TILES) && compare_kinds(entries, &entries[taken]) == 0;
         taken++) {
        for (int keys = 0; keys < 2; keys++)
            rows += rsp_max(entries[taken].buckets[keys], rsp_length(side_of(&entries[taken], keys)));
        if (rows > most_rows && taken > 0) break;
    }
    return taken;
}

/* cuDNN takes empty tiles only from 9.25 on, so each spare entry of the batch is one token of zeros. */
static void choose_sizes(const entry *entries, int64_t count, rsp_cudnn_shape *shape) {
    bool ragged = count > 1 && entries->buckets[0] == 0, whole = count == 1;
    shape->batch = ragged ? FEWEST_RAGGED_TILES : 1;
    while (shape->batch < count) shape->batch *= ragged ? 4 : 2;
    int64_t longest = 0;
    for (int keys = 0; keys < 2; keys++) {
        int64_t rows = ragged ? shape->batch - count : 0;
        for (int64_t i = 0; i < (ragged ? count : 1); i++) {
            rows += rsp_length(side_of(&entries[i], keys));
            longest = rsp_max(longest, rsp_length(side_of(&entries[i], keys)));
        }
        int64_t size = bucket(rows, ragged ? FEWEST_RAGGED_ROWS : FEWEST_ROWS);
        *(keys ? &shape->keys : &shape->queries) = size;
        whole &= size == rows;
    }
    shape->packing = ragged ? RSP_RAGGED : whole ? RSP_WHOLE : RSP_PADDED;
    int64_t bound = SHORT_TILE;
    while (bound < longest) bound *= 4;
    shape->longest = ragged && bound < rsp_max(shape->queries, shape->keys) ? bound : 0;
    shape->left = entries->tile.window.left;
    shape->causal = entries->tile.window.right == 0;
}

static rsp_status add_lengths(rsp_lowered *lowered, const rsp_span_list *spans, int operand,
                              rsp_cudnn_call *call) {
    RSP_TRY(rsp_add_table(lowered->tables, NULL, call->shape.batch * (int64_t)sizeof(int32_t),
                          &call->tables[operand]));
    int32_t *lengths = (int32_t *)(lowered->tables->items + call->tables[operand]);
    for (int64_t i = 0; i < call->shape.batch; i++)
        lengths[i] = i < spans->count ? (int32_t)rsp_length(spans->items[i].rows) : 1;
    return RSP_OK;
}

static rsp_status add_offsets(rsp_lowered *lowered, const rsp_span_list *spans, int64_t used, int tensor,
                              rsp_cudnn_call *call) {
    int64_t *start = &call->tables[RSP_OFFSETS + tensor];
    RSP_TRY(rsp_add_table(lowered->tables, NULL, (call->shape.batch + 1) * (int64_t)sizeof(int64_t), start));
    int64_t *offsets = (int64_t *)(lowered->tables->items + *start),
            stride = rsp_extent_of(&call->shape, tensor).strides[2];
    for (int64_t i = 0; i <= call->shape.batch; i++)
        offsets[i] = (i < spans->count ? spans->items[i].at : used + i - spans->count) * stride;
    return RSP_OK;
}

/* `spans` has room for the entries, and their count. */
static rsp_status add_side(rsp_lowered *lowered, const entry *entries, rsp_span_list *spans, bool keys,
                           rsp_cudnn_call *call) {
    const rsp_cudnn_shape *shape = &call->shape;
    rsp_lowered_rows *rows = keys ? &call->keys : &call->queries;
    for (int64_t i = 0, at = 0; i < spans->count; i++) {
        spans->items[i] = (rsp_span){side_of(&entries[i], keys), at, entries[i].backwards};
        at += shape->packing == RSP_RAGGED ? rsp_length(spans->items[i].rows)
              : keys                       ? shape->keys
                                           : shape->queries;
    }
    RSP_TRY(rsp_lower_rows(lowered->tables, spans, rows));
    rows->filled = rsp_rows_of(shape, keys);
    if (shape->packing == RSP_RAGGED || shape->batch == 1)
        rows->filled = rsp_min(rows->filled, rows->used + shape->batch - spans->count + OVERHANG);
    if (shape->packing != RSP_WHOLE)
        RSP_TRY(add_lengths(lowered, spans, keys ? RSP_KEY_LENGTHS : RSP_QUERY_LENGTHS, call));
    for (int tensor = 0; tensor < RSP_FORWARD_TENSORS && shape->packing == RSP_RAGGED; tensor++)
        if (rsp_has_keys(tensor) == keys) RSP_TRY(add_offsets(lowered, spans, rows->used, tensor, call));
    return RSP_OK;
}

rsp_status rsp_lower_attention(rsp_lowered *lowered, const rsp_pass *pass, const rsp_step *step,
                               const rsp_cudnn_call *like, int capability) {
    const rsp_view *views = pass->views.items + step->views.start;
    int64_t most_rows = rsp_max(2 * (views[0].tokens + views[1].tokens), ALWAYS_STAGED);
    rsp_tile_list tiles = {0};
    rsp_span_list spans = {0};
    entry *entries = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_lower_to_tiles(pass->blocks.items + step->items.start, rsp_length(step->items),
                                       RSP_TILES_OF_FEW_WINDOWS, &tiles));
    RSP_TRY_OR_DONE(RSP_NEW(entries, tiles.count));
    RSP_TRY_OR_DONE(RSP_NEW(spans.items, tiles.count));
    for (int64_t i = 0; i < tiles.count; i++)
        entries[i] = entry_for(tiles.items[i], rsp_takes_ragged(capability));
    qsort(entries, (size_t)tiles.count, sizeof *entries, compare_entries);
    for (int64_t first = 0; first < tiles.count; first += spans.count) {
        rsp_cudnn_call call = *like;
        spans.count = count_for_call(entries + first, tiles.count - first, most_rows);
        choose_sizes(entries + first, spans.count, &call.shape);
        for (int keys = 0; keys < 2; keys++)
            RSP_TRY_OR_DONE(add_side(lowered, entries + first, &spans, keys, &call));
        RSP_TRY_OR_DONE(RSP_PUSH(lowered->calls, call));
    }
done:
    free(tiles.items);
    free(spans.items);
    free(entries);
    return status;
}
