/* The entries of a work list, as GPU kernels read them. plan/work_list.h makes them.
 *
 * A thread block owns an item's rows, which are queries or keys, and walks the other side in tiles. It knows
 * no mask: a tile is either full or has a bitmap. */
#ifndef RSP_PLAN_WORK_ITEM_H
#define RSP_PLAN_WORK_ITEM_H

#include <stdint.h>

enum { RSP_LARGEST_TILE = 128, RSP_FULL_TILE = -1, RSP_NEVER_VISITED = -1 };

typedef enum rsp_side { RSP_QUERIES, RSP_KEYS, RSP_SIDES } rsp_side;

/* An item owns up to `rows` rows of its side, and meets `columns` of the other at a time. A kernel that owns
 * no rows of a side has zeros for it. In exact mode, `columns` divides RSP_KEY_TILE. */
typedef struct rsp_tile_shape {
    int rows, columns;
} rsp_tile_shape;

/* The rows that one thread block owns. It has at least one strip. */
typedef struct rsp_item {
    int32_t row, rows;
    int32_t first_strip, end_strip;
} rsp_item;

/* Tiles that follow each other from `column` on, and all have the same visible pairs. */
typedef struct rsp_strip {
    int32_t column, tiles;
    int32_t bitmap; /* its first row among the bitmaps' rows, or RSP_FULL_TILE */
    int64_t offset; /* of its slices, for ALiBi */
} rsp_strip;

/* Which columns a row of a tile sees. Four threads share a row of a tensor core's accumulator, with columns
 * 8 j + 2 t and the next in thread t. Word t has those, as bits 2 j and 2 j + 1. */
typedef struct rsp_bitmap_row {
    uint32_t words[4];
} rsp_bitmap_row;

/* The first and the last launch of a forward pass in which an item has a query. The first starts its softmax,
 * and the last writes its output. */
typedef struct rsp_visits {
    int32_t first, last;
} rsp_visits;

#endif
