/* What kernels read of a plan, in one block of bytes that goes to the GPU at once. Like planning, making it
 * is pure. */
#ifndef RSP_CUDA_TABLES_H
#define RSP_CUDA_TABLES_H

#include "cuda/rows.h"
#include "plan/steps.h"

enum { RSP_NO_TABLE = -1 };

typedef RSP_LIST(char) rsp_tables;

/* Adds a copy of `data`, or zeros for NULL, at a multiple of 16 bytes. */
rsp_status rsp_add_table(rsp_tables *tables, const void *data, int64_t bytes, int64_t *start);

/* Rows that are staged from row `at` on. */
typedef struct rsp_span {
    rsp_range rows;
    int64_t at;
    bool backwards;
} rsp_span;
typedef RSP_LIST(rsp_span) rsp_span_list;

/* An rsp_row_map, whose links are still a byte of the tables. */
typedef struct rsp_lowered_rows {
    int64_t links, first, used;
    int64_t filled; /* with the padding that a kernel may read */
} rsp_lowered_rows;

/* The spans ascend by `at`, and there is one at least. */
rsp_status rsp_lower_rows(rsp_tables *tables, const rsp_span_list *spans, rsp_lowered_rows *rows);

/* `tables` is their copy on the GPU. */
static inline rsp_row_map rsp_map_of(const char *tables, const rsp_lowered_rows *rows) {
    const void *links = rows->links == RSP_NO_TABLE ? NULL : tables + rows->links;
    return (rsp_row_map){links, rows->first, rows->used};
}

#endif
