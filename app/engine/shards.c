/* Passes tensors between the ranks' devices and a visitor on the host. */
#include "engine/shards.h"

typedef struct pass {
    const sharded_model *model;
    float *array;
    bool reads;
    int visiting; /* the rank that has the visitor */
    part_visitor *visit;
    void *context;
    rsp_status status; /* after a failure the chunks are still sent, so that the ranks stay in step */
} pass;

/* The tensor's element at which a rank's shard of its unit starts, which may lie outside the tensor. */
static int64_t first_element(const sharded_model *m, const named_tensor *tensor, int rank) {
    return rank * unit_shard_size(&m->all->units.items[tensor->unit], rsp_group_degree(m->group)) -
           tensor->offset;
}

static rsp_status move(const sharded_model *m, bool sends, int peer, int64_t bytes) {
    rsp_transfer transfer;
    RSP_TRY(sends ? rsp_start_send(m->group, &transfer, peer, m->chunk, bytes)
                  : rsp_start_receive(m->group, &transfer, peer, m->chunk, bytes));
    return rsp_wait(m->group, &transfer, 1);
}

static rsp_status pass_chunk(pass *p, int64_t index, int owner, rsp_range chunk) {
    const sharded_model *m = p->model;
    const named_tensor *tensor = &m->all->tensors.items[index];
    int rank = rsp_group_rank(m->group), from = p->reads ? owner : p->visiting,
        to = p->reads ? p->visiting : owner;
    int64_t bytes = rsp_length(chunk) * (int64_t)sizeof(float);
    float *own = rank == owner
                     ? p->array + m->starts[tensor->unit] + (chunk.start - first_element(m, tensor, rank))
                     : NULL;
    if (rank == from && p->status == RSP_OK)
        p->status = p->reads ? m->device->read(m->device, m->chunk, own, bytes)
                             : p->visit(p->context, index, chunk, m->chunk);
    if (from != to) RSP_TRY(move(m, rank == from, rank == from ? to : from, bytes));
    if (rank == to && !p->reads) m->device->write(m->device, own, m->chunk, bytes);
    if (rank == to && p->reads && p->status == RSP_OK)
        p->status = p->visit(p->context, index, chunk, m->chunk);
    return RSP_OK;
}

/* Passes the shards of these ranks. */
static rsp_status run(pass *p, rsp_range owners) {
    const sharded_model *m = p->model;
    for (int64_t i = 0; i < m->all->tensors.count; i++) {
        const named_tensor *tensor = &m->all->tensors.items[i];
        for (int owner = (int)owners.start; owner < owners.end; owner++) {
            int64_t end = rsp_min(first_element(m, tensor, owner + 1), tensor->count);
            for (int64_t at = rsp_max(first_element(m, tensor, owner), 0); at < end; at += HOST_CHUNK_FLOATS)
                RSP_TRY(pass_chunk(p, i, owner, (rsp_range){at, rsp_min(at + HOST_CHUNK_FLOATS, end)}));
        }
    }
    if (!p->reads && p->array == m->values && m->rounded.data != m->values)
        m->device->copy(m->device, m->rounded, sharded_model_flat(m, m->values));
    return RSP_OK;
}

static rsp_status on_own_rank(pass p) {
    p.visiting = rsp_group_rank(p.model->group);
    RSP_TRY(run(&p, (rsp_range){p.visiting, p.visiting + 1}));
    return p.status;
}

static rsp_status through_rank_0(pass p) {
    rsp_group *group = p.model->group;
    int rank = rsp_group_rank(group);
    RSP_TRY(run(&p, (rsp_range){rank, rank == 0 ? rsp_group_degree(group) : rank + 1}));
    return rsp_group_agree(group, p.status);
}

rsp_status shards_read(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    return on_own_rank((pass){m, array, true, .visit = visit, context});
}

rsp_status shards_write(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    return on_own_rank((pass){m, array, false, .visit = visit, context});
}

rsp_status shards_gather(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    return through_rank_0((pass){m, array, true, .visit = visit, context});
}

rsp_status shards_scatter(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    return through_rank_0((pass){m, array, false, .visit = visit, context});
}
