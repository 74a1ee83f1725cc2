/* All-gathers each unit's weights, reduce-scatters its gradients, and passes whole tensors through rank 0. */
#include "engine/sharded_model.h"

static bool is_alone(const sharded_model *m) { return rsp_group_degree(m->group) == 1; }

/* The part of a unit that a rank owns. */
static rsp_range owned_part(const sharded_model *m, int64_t index, int rank) {
    int64_t count = m->all->units.items[index].count, ranks = rsp_group_degree(m->group);
    return (rsp_range){rsp_cut(count, ranks, rank), rsp_cut(count, ranks, rank + 1)};
}

static int buffer_index(const parameters *all, int64_t index) {
    bool is_wide = index == EMBEDDING_UNIT || rsp_length(all->units.items[index].slots[HEAD]) > 0;
    return is_wide ? 0 : 1 + (int)(index % LAYER_BUFFERS);
}

/* A buffer can hold the longest shard from every rank. */
static int64_t buffer_floats(const parameters *all, int64_t ranks, int which) {
    int64_t floats = 0;
    for (int64_t i = 0; ranks > 1 && i < all->units.count; i++)
        if (buffer_index(all, i) == which)
            floats = rsp_max(floats, rsp_round_up(all->units.items[i].count, ranks));
    return floats;
}

int64_t sharded_model_buffer_bytes(const parameters *all, int64_t ranks, bool trains) {
    int64_t floats = 0;
    for (int which = 0; which < UNIT_BUFFERS; which++) floats += buffer_floats(all, ranks, which);
    return floats * (1 + trains) * (int64_t)sizeof(float);
}

rsp_status sharded_model_init(sharded_model *m, const parameters *all, rsp_group *group, rsp_cpu *cpu,
                              bool trains) {
    *m = (sharded_model){.all = all, .group = group, .cpu = cpu};
    RSP_TRY(RSP_NEW(m->starts, all->units.count));
    for (int64_t i = 0; i < all->units.count; i++) {
        m->starts[i] = m->count;
        m->count +=
            rsp_round_up(rsp_length(owned_part(m, i, rsp_group_rank(group))), RSP_CACHE_LINE / sizeof(float));
    }
    RSP_TRY(RSP_NEW(m->chunk, rsp_group_rank(group) == 0 && !is_alone(m) ? ROOT_CHUNK_FLOATS : 0));
    RSP_TRY(RSP_NEW(m->values, m->count));
    if (trains) RSP_TRY(RSP_NEW(m->gradients, m->count));
    for (int which = 0; which < UNIT_BUFFERS; which++) {
        int64_t floats = buffer_floats(all, rsp_group_degree(group), which);
        RSP_TRY(RSP_NEW(m->buffers[which].values, floats));
        if (trains) RSP_TRY(RSP_NEW(m->buffers[which].gradients, floats));
        RSP_TRY(RSP_NEW(m->buffers[which].transfers, 2 * (int64_t)rsp_group_degree(group)));
    }
    return RSP_OK;
}

void sharded_model_free(sharded_model *m) {
    for (unit_buffer *b = m->buffers; b < m->buffers + UNIT_BUFFERS; b++) {
        free(b->values);
        free(b->gradients);
        free(b->transfers);
    }
    free(m->values);
    free(m->gradients);
    free(m->starts);
    free(m->chunk);
}

/* Starts an all-gather of a unit's values, or the all-to-all of its gradients that a reduce-scatter needs. */
static rsp_status start_exchange(sharded_model *m, unit_buffer *b) {
    rsp_group *group = m->group;
    bool reduces = b->state == BUFFER_REDUCING;
    rsp_range own = owned_part(m, b->unit, rsp_group_rank(group));
    const float *own_values = m->values + m->starts[b->unit];
    rsp_transfer *next = b->transfers;
    for (int distance = 1; distance < rsp_group_degree(group); distance++) {
        int peer = (rsp_group_rank(group) + distance) % rsp_group_degree(group);
        rsp_range theirs = owned_part(m, b->unit, peer);
        int64_t own_bytes = rsp_length(own) * (int64_t)sizeof(float),
                their_bytes = rsp_length(theirs) * (int64_t)sizeof(float);
        if (reduces) {
            RSP_TRY(rsp_start_receive(group, next++, peer, b->values + peer * rsp_length(own), own_bytes));
            RSP_TRY(rsp_start_send(group, next++, peer, b->gradients + theirs.start, their_bytes));
        } else {
            RSP_TRY(rsp_start_receive(group, next++, peer, b->values + theirs.start, their_bytes));
            RSP_TRY(rsp_start_send(group, next++, peer, own_values, own_bytes));
        }
    }
    if (!reduces) memcpy(b->values + own.start, own_values, (size_t)rsp_length(own) * sizeof(float));
    return RSP_OK;
}

static void add_received(sharded_model *m, const unit_buffer *b) {
    rsp_group *group = m->group;
    rsp_range own = owned_part(m, b->unit, rsp_group_rank(group));
    for (int peer = 0; peer < rsp_group_degree(group); peer++)
        layer_kernels_for(m->cpu)->add(m->cpu, m->gradients + m->starts[b->unit],
                                       peer == rsp_group_rank(group) ? b->gradients + own.start
                                                                     : b->values + peer * rsp_length(own),
                                       rsp_length(own));
}

static rsp_status finish_exchange(sharded_model *m, unit_buffer *b) {
    if (b->state != BUFFER_GATHERING && b->state != BUFFER_REDUCING) return RSP_OK;
    RSP_TRY(rsp_wait(m->group, b->transfers, 2 * ((int64_t)rsp_group_degree(m->group) - 1)));
    if (b->state == BUFFER_REDUCING) add_received(m, b);
    b->state = b->state == BUFFER_GATHERING ? BUFFER_GATHERED : BUFFER_EMPTY;
    return RSP_OK;
}

static unit_buffer *buffer_of(sharded_model *m, int64_t index) {
    return &m->buffers[buffer_index(m->all, index)];
}

static rsp_status claim_buffer(sharded_model *m, int64_t index) {
    unit_buffer *b = buffer_of(m, index);
    if (b->unit == index && b->state != BUFFER_REDUCING) return RSP_OK;
    RSP_TRY(finish_exchange(m, b));
    b->unit = index, b->state = BUFFER_EMPTY;
    return RSP_OK;
}

rsp_status unit_prefetch(sharded_model *m, int64_t index) {
    unit_buffer *b = buffer_of(m, index);
    if (is_alone(m)) return RSP_OK;
    RSP_TRY(claim_buffer(m, index));
    if (b->state != BUFFER_EMPTY) return RSP_OK;
    b->state = BUFFER_GATHERING;
    return start_exchange(m, b);
}

static rsp_status fill_buffer(sharded_model *m, int64_t index, int parts) {
    unit_buffer *b = buffer_of(m, index);
    RSP_TRY(parts & UNIT_VALUES ? unit_prefetch(m, index) : claim_buffer(m, index));
    if (parts & UNIT_GRADIENTS && !b->has_gradients) {
        clear_floats(m->cpu, b->gradients, m->all->units.items[index].count);
        b->has_gradients = true;
    }
    return finish_exchange(m, b);
}

rsp_status unit_acquire(sharded_model *m, int64_t index, int parts, unit_view *view) {
    const unit_buffer *b = buffer_of(m, index);
    int64_t start = m->starts[index];
    if (!is_alone(m)) RSP_TRY(fill_buffer(m, index, parts));
    *view = (unit_view){0};
    for (slot place = 0; place < SLOTS; place++) {
        rsp_range at = m->all->units.items[index].slots[place];
        if (rsp_length(at) == 0) continue;
        if (parts & UNIT_VALUES)
            view->value[place] = (is_alone(m) ? m->values + start : b->values) + at.start;
        if (parts & UNIT_GRADIENTS)
            view->gradient[place] = (is_alone(m) ? m->gradients + start : b->gradients) + at.start;
    }
    return RSP_OK;
}

rsp_status unit_reduce_gradients(sharded_model *m, int64_t index) {
    unit_buffer *b = buffer_of(m, index);
    if (is_alone(m)) return RSP_OK;
    b->state = BUFFER_REDUCING, b->has_gradients = false;
    return start_exchange(m, b);
}

rsp_status sharded_model_wait(sharded_model *m) {
    for (unit_buffer *b = m->buffers; b < m->buffers + UNIT_BUFFERS; b++) {
        RSP_TRY(finish_exchange(m, b));
        b->state = BUFFER_EMPTY, b->has_gradients = false;
    }
    return RSP_OK;
}

/* Whole tensors */

/* The range counts in the tensor's elements. */
static rsp_range part_of(const sharded_model *m, const named_tensor *tensor, int rank) {
    rsp_range owned = owned_part(m, tensor->unit, rank);
    return rsp_intersect((rsp_range){owned.start - tensor->offset, owned.end - tensor->offset},
                         (rsp_range){0, tensor->count});
}

static float *own_element(const sharded_model *m, float *array, const named_tensor *tensor, int64_t element) {
    int64_t in_shard = tensor->offset + element - owned_part(m, tensor->unit, rsp_group_rank(m->group)).start;
    return array + m->starts[tensor->unit] + in_shard;
}

rsp_status shards_visit(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    for (int64_t i = 0; i < m->all->tensors.count; i++) {
        const named_tensor *tensor = &m->all->tensors.items[i];
        rsp_range part = part_of(m, tensor, rsp_group_rank(m->group));
        if (rsp_length(part) > 0) RSP_TRY(visit(context, i, part, own_element(m, array, tensor, part.start)));
    }
    return RSP_OK;
}

/* After a visitor has failed the chunks are still sent, so that the ranks stay in step. */
typedef struct root_pass {
    const sharded_model *model;
    float *array;
    bool gathers;
    part_visitor *visit;
    void *context;
    rsp_status visited;
} root_pass;

static rsp_status move(rsp_group *group, bool sends, int peer, float *values, int64_t count) {
    rsp_transfer transfer;
    int64_t bytes = count * (int64_t)sizeof *values;
    RSP_TRY(sends ? rsp_start_send(group, &transfer, peer, values, bytes)
                  : rsp_start_receive(group, &transfer, peer, values, bytes));
    return rsp_wait(group, &transfer, 1);
}

static rsp_status pass_chunk(root_pass *p, int64_t index, int owner, rsp_range chunk) {
    const sharded_model *m = p->model;
    float *values = owner == rsp_group_rank(m->group)
                        ? own_element(m, p->array, &m->all->tensors.items[index], chunk.start)
                        : m->chunk;
    if (rsp_group_rank(m->group) > 0) return move(m->group, p->gathers, 0, values, rsp_length(chunk));
    if (owner > 0 && p->gathers) RSP_TRY(move(m->group, false, owner, values, rsp_length(chunk)));
    if (p->visited == RSP_OK) p->visited = p->visit(p->context, index, chunk, values);
    return owner > 0 && !p->gathers ? move(m->group, true, owner, values, rsp_length(chunk)) : RSP_OK;
}

static rsp_status pass_through_rank_0(root_pass p) {
    rsp_group *group = p.model->group;
    const parameters *all = p.model->all;
    for (int64_t i = 0; i < all->tensors.count; i++)
        for (int owner = rsp_group_rank(group);
             owner < (rsp_group_rank(group) == 0 ? rsp_group_degree(group) : rsp_group_rank(group) + 1);
             owner++) {
            rsp_range part = part_of(p.model, &all->tensors.items[i], owner);
            for (int64_t at = part.start; at < part.end; at += ROOT_CHUNK_FLOATS)
                RSP_TRY(pass_chunk(&p, i, owner, (rsp_range){at, rsp_min(at + ROOT_CHUNK_FLOATS, part.end)}));
        }
    return rsp_group_agree(group, p.visited);
}

rsp_status shards_gather(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    return pass_through_rank_0((root_pass){m, array, true, visit, context, RSP_OK});
}

rsp_status shards_scatter(const sharded_model *m, float *array, part_visitor *visit, void *context) {
    return pass_through_rank_0((root_pass){m, array, false, visit, context, RSP_OK});
}
