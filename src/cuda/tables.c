#include "cuda/tables.h"

rsp_status rsp_add_table(rsp_tables *tables, const void *data, int64_t bytes, int64_t *start) {
    int64_t space = rsp_round_up(bytes, 16);
    *start = tables->count;
    if (space == 0) return RSP_OK;
    RSP_TRY(RSP_RESERVE(*tables, space));
    memset(tables->items + *start, 0, (size_t)space);
    if (data) memcpy(tables->items + *start, data, (size_t)bytes);
    tables->count += space;
    return RSP_OK;
}

/* `latest` has, for each row from `first_row` on, its last staged row so far plus one. */
static void link_span(rsp_span span, int64_t first_row, int32_t *latest, rsp_row_link *links) {
    for (int64_t i = 0; i < rsp_length(span.rows); i++) {
        int64_t row = span.backwards ? span.rows.end - 1 - i : span.rows.start + i;
        int32_t staged = (int32_t)(span.at + i), before = latest[row - first_row] - 1;
        links[staged] = (rsp_row_link){(int32_t)row, -1, before < 0};
        if (before >= 0) links[before].next = staged;
        latest[row - first_row] = staged + 1;
    }
}

rsp_status rsp_lower_rows(rsp_tables *tables, const rsp_span_list *spans, rsp_lowered_rows *rows) {
    rsp_range extent = spans->items[0].rows;
    bool in_a_row = true;
    *rows = (rsp_lowered_rows){.links = RSP_NO_TABLE, .first = extent.start};
    for (const rsp_span *span = spans->items; span < spans->items + spans->count; span++) {
        in_a_row &= !span->backwards && span->at == rows->used && span->rows.start == rows->first + span->at;
        rows->filled = rows->used = span->at + rsp_length(span->rows);
        extent = (rsp_range){rsp_min(extent.start, span->rows.start), rsp_max(extent.end, span->rows.end)};
    }
    if (in_a_row) return RSP_OK;
    int32_t *latest;
    RSP_TRY(rsp_add_table(tables, NULL, rows->used * (int64_t)sizeof(rsp_row_link), &rows->links));
    RSP_TRY(RSP_NEW(latest, rsp_length(extent)));
    rsp_row_link *links = (rsp_row_link *)(tables->items + rows->links);
    for (int64_t i = 0; i < rows->used; i++) links[i] = (rsp_row_link){-1, -1, false};
    for (int64_t i = 0; i < spans->count; i++) link_span(spans->items[i], extent.start, latest, links);
    free(latest);
    return RSP_OK;
}
