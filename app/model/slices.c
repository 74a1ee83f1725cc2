#include "model/slices.h"

rsp_status slices_init(slices *s, const parameters *all, rsp_group *group) {
    *s = (slices){.all = all, .group = group};
    RSP_TRY(RSP_NEW(s->starts, all->units.count));
    for (int64_t i = 0; i < all->units.count; i++) {
        s->starts[i] = s->count;
        s->count +=
            rsp_round_up(rsp_length(slice_of(s, i, rsp_group_rank(group))), RSP_CACHE_LINE / sizeof(float));
    }
    return RSP_NEW(s->chunk,
                   rsp_group_rank(group) == 0 && rsp_group_degree(group) > 1 ? SLICES_CHUNK_FLOATS : 0);
}

void slices_free(slices *s) {
    free(s->starts);
    free(s->chunk);
}

/* In the tensor's elements. */
static rsp_range part_of(const slices *s, const named_tensor *tensor, int rank) {
    rsp_range slice = slice_of(s, tensor->unit, rank);
    return rsp_intersect((rsp_range){slice.start - tensor->offset, slice.end - tensor->offset},
                         (rsp_range){0, tensor->count});
}

static float *own_element(const slices *s, float *array, const named_tensor *tensor, int64_t element) {
    int64_t in_slice = tensor->offset + element - slice_of(s, tensor->unit, rsp_group_rank(s->group)).start;
    return array + s->starts[tensor->unit] + in_slice;
}

rsp_status slices_visit(const slices *s, float *array, part_visitor *visit, void *context) {
    for (int64_t i = 0; i < s->all->tensors.count; i++) {
        const named_tensor *tensor = &s->all->tensors.items[i];
        rsp_range part = part_of(s, tensor, rsp_group_rank(s->group));
        if (rsp_length(part) > 0) RSP_TRY(visit(context, i, part, own_element(s, array, tensor, part.start)));
    }
    return RSP_OK;
}

/* After a visitor's failure the chunks still travel, so that the ranks stay in step. */
typedef struct passage {
    const slices *slices;
    float *array;
    bool collects;
    part_visitor *visit;
    void *context;
    rsp_status visited;
} passage;

static rsp_status move(rsp_group *group, bool sends, int peer, float *values, int64_t count) {
    rsp_transfer transfer;
    int64_t bytes = count * (int64_t)sizeof *values;
    RSP_TRY(sends ? rsp_start_send(group, &transfer, peer, values, bytes)
                  : rsp_start_receive(group, &transfer, peer, values, bytes));
    return rsp_wait(group, &transfer, 1);
}

static rsp_status pass_chunk(passage *p, int64_t index, int owner, rsp_range chunk) {
    const slices *s = p->slices;
    float *values = owner == rsp_group_rank(s->group)
                        ? own_element(s, p->array, &s->all->tensors.items[index], chunk.start)
                        : s->chunk;
    if (rsp_group_rank(s->group) > 0) return move(s->group, p->collects, 0, values, rsp_length(chunk));
    if (owner > 0 && p->collects) RSP_TRY(move(s->group, false, owner, values, rsp_length(chunk)));
    if (p->visited == RSP_OK) p->visited = p->visit(p->context, index, chunk, values);
    return owner > 0 && !p->collects ? move(s->group, true, owner, values, rsp_length(chunk)) : RSP_OK;
}

static rsp_status pass_through_rank_0(passage p) {
    rsp_group *group = p.slices->group;
    const parameters *all = p.slices->all;
    for (int64_t i = 0; i < all->tensors.count; i++)
        for (int owner = rsp_group_rank(group);
             owner < (rsp_group_rank(group) == 0 ? rsp_group_degree(group) : rsp_group_rank(group) + 1);
             owner++) {
            rsp_range part = part_of(p.slices, &all->tensors.items[i], owner);
            for (int64_t at = part.start; at < part.end; at += SLICES_CHUNK_FLOATS)
                RSP_TRY(
                    pass_chunk(&p, i, owner, (rsp_range){at, rsp_min(at + SLICES_CHUNK_FLOATS, part.end)}));
        }
    return rsp_group_agree(group, p.visited);
}

rsp_status slices_collect(const slices *s, float *array, part_visitor *visit, void *context) {
    return pass_through_rank_0((passage){s, array, true, visit, context, RSP_OK});
}

rsp_status slices_distribute(const slices *s, float *array, part_visitor *visit, void *context) {
    return pass_through_rank_0((passage){s, array, false, visit, context, RSP_OK});
}
