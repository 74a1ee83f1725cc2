/* Gathers the shards in rank order, then puts their runs in place. */
#include <ringspan/attention.h>

#include "comm/group.h"
#include "plan/layout.h"

static rsp_status check(const rsp_group *group, const rsp_layout *layout, const void *shard,
                        int64_t token_bytes, const void *whole) {
    int degree = group ? group->degree : 1;
    if (!layout) return RSP_FAIL(RSP_INVALID, "the layout is NULL");
    if (layout->degree != degree)
        return RSP_FAIL(RSP_INVALID, "the layout has degree %d, but the group %d", layout->degree, degree);
    if (token_bytes < 1 || (!whole && layout->tokens > 0) ||
        (!shard && rsp_layout_tokens(layout, group ? group->rank : 0) > 0))
        return RSP_FAIL(RSP_INVALID, "rsp_unshard needs both arrays and at least one byte a token");
    return RSP_OK;
}

static rsp_status gather(rsp_group *group, const rsp_layout *layout, const void *shard, int64_t token_bytes,
                         char *shards) {
    const rsp_check_item items[] = {{"the layout", RSP_ITEM_HASH, .hash = layout->hash},
                                    {"the bytes a token", RSP_ITEM_INTEGER, .integer = token_bytes}};
    RSP_TRY(rsp_check_consistency(group, RSP_OK, items, RSP_COUNT(items)));
    int64_t *offsets = group->offsets;
    for (int rank = 0; rank <= group->degree; rank++) offsets[rank] = layout->first_token[rank] * token_bytes;
    if (shard)
        memcpy(shards + offsets[group->rank], shard,
               (size_t)(offsets[group->rank + 1] - offsets[group->rank]));
    return rsp_all_gather_at(group, shards, offsets);
}

rsp_status rsp_unshard(rsp_group *group, const rsp_layout *layout, const void *shard, int64_t token_bytes,
                       void *whole) {
    char *shards = NULL;
    rsp_status status = check(group, layout, shard, token_bytes, whole);
    if (status == RSP_OK && group && !(shards = rsp_allocate(layout->tokens, (size_t)token_bytes)))
        status = RSP_NO_MEMORY;
    if (status != RSP_OK) return rsp_group_agree(group, status);
    if (group) status = gather(group, layout, shard, token_bytes, shards);
    const char *from = group ? shards : shard;
    for (int64_t i = 0; status == RSP_OK && from && whole && i < layout->run_count; i++) {
        int64_t bytes = (layout->by_rank[i].end - layout->by_rank[i].start) * token_bytes;
        memcpy((char *)whole + layout->by_rank[i].start * token_bytes, from, (size_t)bytes);
        from += bytes;
    }
    free(shards);
    return status;
}
