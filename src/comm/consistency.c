/* The consistency check. Ranks compare one hash each, and only if those differ do they exchange enough to
 * say why. */
#include <stdio.h>

#include "base/integer.h"
#include "base/memory.h"
#include "comm/group.h"

enum { FAILED = 0, NAME_BYTES = 48 };

typedef struct report {
    int64_t status;
    char error[RSP_ERROR_BYTES];
    char first_name[NAME_BYTES]; /* tells one collective call from another */
    uint64_t values[RSP_MAX_CHECK_ITEMS];
} report;

/* A part of a group numbers its ranks as the whole does, from `first`. */
static rsp_status explain_failure(const report *reports, int degree, int first, int failed) {
    bool everywhere = true;
    for (int rank = 0; rank < degree; rank++)
        everywhere &= strcmp(reports[rank].error, reports[failed].error) == 0;
    rsp_status status = (rsp_status)reports[failed].status;
    return everywhere ? RSP_FAIL(status, "%s", reports[failed].error)
                      : RSP_FAIL(status, "rank %d: %s", first + failed, reports[failed].error);
}

static rsp_status explain_difference(rsp_check_item item, uint64_t first, uint64_t other, int rank) {
    rsp_check_item a = {.hash = first}, b = {.hash = other};
    if (item.kind == RSP_ITEM_INTEGER)
        return RSP_FAIL(RSP_MISMATCH, "ranks differ in %s: %" PRId64 " on rank 0, %" PRId64 " on rank %d",
                        item.name, a.integer, b.integer, rank);
    if (item.kind == RSP_ITEM_REAL)
        return RSP_FAIL(RSP_MISMATCH, "ranks differ in %s: %.9g on rank 0, %.9g on rank %d", item.name,
                        a.real, b.real, rank);
    return RSP_FAIL(RSP_MISMATCH, "ranks 0 and %d differ in %s", rank, item.name);
}

static rsp_status explain(const rsp_group *group, const report *reports, const rsp_check_item *items,
                          int64_t count) {
    int degree = group->degree;
    for (int rank = 0; rank < degree; rank++)
        if (reports[rank].status != RSP_OK) return explain_failure(reports, degree, group->first, rank);
    for (int rank = 1; rank < degree; rank++)
        if (strcmp(reports[rank].first_name, reports[0].first_name) != 0)
            return RSP_FAIL(RSP_MISMATCH, "ranks 0 and %d are in different collective calls", rank);
    for (int64_t i = 0; i < count; i++)
        for (int rank = 1; rank < degree; rank++)
            if (reports[rank].values[i] != reports[0].values[i])
                return explain_difference(items[i], reports[0].values[i], reports[rank].values[i], rank);
    return RSP_FAIL(RSP_MISMATCH, "ranks are in different collective calls");
}

static rsp_status exchange_reports(rsp_group *group, rsp_status status, const rsp_check_item *items,
                                   int64_t count) {
    report own = {.status = status}, *reports;
    if (status != RSP_OK) snprintf(own.error, sizeof own.error, "%s", rsp_last_error());
    if (status == RSP_OK && count > 0) snprintf(own.first_name, sizeof own.first_name, "%s", items[0].name);
    for (int64_t i = 0; status == RSP_OK && i < count; i++) own.values[i] = items[i].hash;
    if (RSP_NEW(reports, group->degree) != RSP_OK)
        return rsp_group_abort(group,
                               RSP_FAIL(RSP_NO_MEMORY, "rank %d: %s", group->whole->rank, rsp_last_error()));
    reports[group->rank] = own;
    status = rsp_all_gather(group, reports, group->degree, sizeof own);
    if (status == RSP_OK) status = explain(group, reports, items, count);
    free(reports);
    return status;
}

rsp_status rsp_check_and_sum(rsp_group *group, rsp_status status, const rsp_check_item *items, int64_t count,
                             double *values, int64_t value_count) {
    if (!group || group->degree == 1 || (group->whole->aborted && status != RSP_OK)) return status;
    uint64_t digest = 0;
    for (int64_t i = 0; status == RSP_OK && i < count; i++) digest = rsp_hash(digest, items[i].hash);
    digest = status == RSP_OK ? digest | 1 : FAILED;
    RSP_TRY(rsp_gather_and_sum(group, &digest, values, value_count));
    for (int rank = 0; rank < group->degree; rank++)
        if (group->words[rank * (1 + value_count)] != digest || digest == FAILED)
            return exchange_reports(group, status, items, count);
    return RSP_OK;
}

rsp_status rsp_check_consistency(rsp_group *group, rsp_status status, const rsp_check_item *items,
                                 int64_t count) {
    if (status == RSP_OK && (count < 0 || count > RSP_MAX_CHECK_ITEMS))
        status =
            RSP_FAIL(RSP_INVALID, "a check takes 0 to %d items, not %" PRId64, RSP_MAX_CHECK_ITEMS, count);
    return rsp_check_and_sum(group, status, items, count, NULL, 0);
}

rsp_status rsp_group_agree(rsp_group *group, rsp_status status) {
    return rsp_check_consistency(group, status, NULL, 0);
}
