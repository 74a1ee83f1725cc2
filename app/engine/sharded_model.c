/* All-gathers each unit's weights, and reduce-scatters its gradients. */
#include "engine/sharded_model.h"

#include "device/sizes.h"

_Static_assert((int)UNIT_BUFFERS <= DEVICE_EXCHANGES, "each buffer may have an exchange under way");

static bool is_alone(const sharded_model *m) { return rsp_group_degree(m->group) == 1; }

static int64_t shard_size(const sharded_model *m, int64_t index) {
    return unit_shard_size(&m->all->units.items[index], rsp_group_degree(m->group));
}

static int buffer_index(const parameters *all, int64_t index) {
    bool is_wide = index == EMBEDDING_UNIT || rsp_length(all->units.items[index].slots[HEAD]) > 0;
    return is_wide ? 0 : index == all->norms_unit ? 1 : 2 + (int)(index % LAYER_BUFFERS);
}

static int64_t buffer_elements(const parameters *all, int64_t ranks, int which) {
    int64_t most = 0;
    for (int64_t i = 0; ranks > 1 && i < all->units.count; i++)
        if (buffer_index(all, i) == which)
            most = rsp_max(most, ranks * unit_shard_size(&all->units.items[i], ranks));
    return most;
}

static int64_t value_bytes(const parameters *all, const device_settings *on, int which, bool trains) {
    bool is_wide = which == buffer_index(all, all->norms_unit) || (trains && device_reduces_by_transfers(on));
    return rsp_type_bytes(is_wide ? RSP_F32 : device_type(on->kind));
}

int64_t sharded_model_buffer_bytes(const parameters *all, const device_settings *on, int64_t ranks,
                                   bool trains) {
    int64_t bytes = 0;
    for (int which = 0; which < UNIT_BUFFERS; which++)
        bytes += buffer_elements(all, ranks, which) *
                 (value_bytes(all, on, which, trains) + trains * (int64_t)sizeof(float));
    return bytes;
}

rsp_status sharded_model_new_array(const sharded_model *m, float **array) {
    int64_t bytes = m->count * (int64_t)sizeof **array;
    RSP_TRY(m->device->allocate(m->device, bytes, (void **)array));
    m->device->clear(m->device, *array, bytes);
    return RSP_OK;
}

rsp_status sharded_model_init(sharded_model *m, const parameters *all, const device_settings *settings,
                              device *d, bool trains) {
    *m = (sharded_model){.all = all, .device = d, .group = d->group};
    RSP_TRY(RSP_NEW(m->starts, all->units.count));
    for (int64_t i = 0; i < all->units.count; i++) m->starts[i] = m->count, m->count += shard_size(m, i);
    RSP_TRY(RSP_NEW(m->chunk, HOST_CHUNK_FLOATS));
    RSP_TRY(sharded_model_new_array(m, &m->values));
    if (trains) RSP_TRY(sharded_model_new_array(m, &m->gradients));
    m->rounded = matrix_of(d->type == RSP_F32 ? m->values : NULL, d->type, 1, m->count);
    if (!m->rounded.data) RSP_TRY(d->allocate(d, matrix_bytes(m->rounded), &m->rounded.data));
    for (int which = 0; which < UNIT_BUFFERS && !is_alone(m); which++) {
        unit_buffer *b = &m->buffers[which];
        int64_t elements = buffer_elements(all, rsp_group_degree(m->group), which);
        RSP_TRY(d->allocate(d, elements * value_bytes(all, settings, which, trains), &b->values));
        if (trains) RSP_TRY(d->allocate(d, elements * (int64_t)sizeof(float), (void **)&b->gradients));
        RSP_TRY(RSP_NEW(b->transfers, 2 * (int64_t)rsp_group_degree(m->group)));
    }
    return RSP_OK;
}

void sharded_model_free(sharded_model *m) {
    device *d = m->device;
    if (!d) return;
    for (unit_buffer *b = m->buffers; b < m->buffers + UNIT_BUFFERS; b++) {
        d->release(d, b->values);
        d->release(d, b->gradients);
        free(b->transfers);
    }
    if (m->rounded.data != m->values) d->release(d, m->rounded.data);
    d->release(d, m->values);
    d->release(d, m->gradients);
    free(m->starts);
    free(m->chunk);
}

/* Exchanges */

/* This rank's shard of a unit's values as they are gathered, or of its gradients. */
static matrix own_shard(const sharded_model *m, int64_t index, bool of_gradients) {
    matrix flat = of_gradients                  ? sharded_model_flat(m, m->gradients)
                  : index == m->all->norms_unit ? sharded_model_flat(m, m->values)
                                                : m->rounded;
    return matrix_of(matrix_at(flat, 0, m->starts[index]), flat.type, 1, shard_size(m, index));
}

static unit_buffer *buffer_of(sharded_model *m, int64_t index) {
    return &m->buffers[buffer_index(m->all, index)];
}

/* All ranks' shards of a unit. */
static matrix whole_unit(sharded_model *m, int64_t index, bool of_gradients) {
    const unit_buffer *b = buffer_of(m, index);
    matrix own = own_shard(m, index, of_gradients);
    if (is_alone(m)) return own;
    return matrix_of(of_gradients ? b->gradients : b->values, own.type, rsp_group_degree(m->group),
                     own.width);
}

static exchange exchange_of(sharded_model *m, const unit_buffer *b) {
    bool reduces = b->state == BUFFER_REDUCING;
    return (exchange){(int)(b - m->buffers),          reduces,   whole_unit(m, b->unit, reduces),
                      own_shard(m, b->unit, reduces), b->values, b->transfers};
}

static rsp_status start_exchange(sharded_model *m, const unit_buffer *b) {
    exchange e = exchange_of(m, b);
    return m->device->start_exchange(m->device, &e);
}

static rsp_status finish_exchange(sharded_model *m, unit_buffer *b) {
    if (b->state != BUFFER_GATHERING && b->state != BUFFER_REDUCING) return RSP_OK;
    exchange e = exchange_of(m, b);
    RSP_TRY(m->device->finish_exchange(m->device, &e));
    b->state = b->state == BUFFER_GATHERING ? BUFFER_GATHERED : BUFFER_EMPTY;
    return RSP_OK;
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
        m->device->clear(m->device, b->gradients, matrix_bytes(whole_unit(m, index, true)));
        b->has_gradients = true;
    }
    return finish_exchange(m, b);
}

rsp_status unit_acquire(sharded_model *m, int64_t index, int parts, unit_view *view) {
    *view = (unit_view){0};
    for (slot place = 0; place < SLOTS; place++) {
        rsp_range at = m->all->units.items[index].slots[place];
        if (rsp_length(at) == 0) continue;
        int64_t holder = is_of_norm(place) ? m->all->norms_unit : index;
        if (!is_alone(m)) RSP_TRY(fill_buffer(m, holder, parts));
        if (parts & UNIT_VALUES) view->value[place] = matrix_at(whole_unit(m, holder, false), 0, at.start);
        if (parts & UNIT_GRADIENTS)
            view->gradient[place] = matrix_at(whole_unit(m, holder, true), 0, at.start);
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
