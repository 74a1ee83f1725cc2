#include "model/sharded_model.h"

static int lane_index(const parameters *all, int64_t index) {
    bool is_wide = index == EMBEDDING_UNIT || rsp_length(all->units.items[index].slots[HEAD]) > 0;
    return is_wide ? 0 : 1 + (int)(index % LANES_OF_LAYERS);
}

/* Enough for the longest slice from every rank. */
static int64_t lane_floats(const parameters *all, int64_t ranks, int which) {
    int64_t floats = 0;
    for (int64_t i = 0; ranks > 1 && i < all->units.count; i++)
        if (lane_index(all, i) == which)
            floats = rsp_max(floats, rsp_round_up(all->units.items[i].count, ranks));
    return floats;
}

int64_t sharded_model_room_bytes(const parameters *all, int64_t ranks, bool learns) {
    int64_t floats = 0;
    for (int which = 0; which < MODEL_LANES; which++) floats += lane_floats(all, ranks, which);
    return floats * (1 + learns) * (int64_t)sizeof(float);
}

rsp_status sharded_model_init(sharded_model *m, const parameters *all, rsp_group *group, rsp_cpu *cpu,
                              bool learns) {
    *m = (sharded_model){.cpu = cpu};
    RSP_TRY(slices_init(&m->slices, all, group));
    RSP_TRY(RSP_NEW(m->values, m->slices.count));
    if (learns) RSP_TRY(RSP_NEW(m->gradients, m->slices.count));
    for (int which = 0; which < MODEL_LANES; which++) {
        int64_t floats = lane_floats(all, rsp_group_degree(group), which);
        RSP_TRY(RSP_NEW(m->lanes[which].values, floats));
        if (learns) RSP_TRY(RSP_NEW(m->lanes[which].gradients, floats));
        RSP_TRY(RSP_NEW(m->lanes[which].transfers, 2 * (int64_t)rsp_group_degree(group)));
    }
    return RSP_OK;
}

void sharded_model_free(sharded_model *m) {
    for (lane *l = m->lanes; l < m->lanes + MODEL_LANES; l++) {
        free(l->values);
        free(l->gradients);
        free(l->transfers);
    }
    free(m->values);
    free(m->gradients);
    slices_free(&m->slices);
}

static bool is_alone(const sharded_model *m) { return rsp_group_degree(m->slices.group) == 1; }

/* Every rank sends each other one a slice: its own of the values, or that one's of the gradients. */
static rsp_status start_exchange(sharded_model *m, lane *l) {
    rsp_group *group = m->slices.group;
    bool sums = l->state == LANE_SUMMING;
    rsp_range own = slice_of(&m->slices, l->unit, rsp_group_rank(group));
    const float *own_values = m->values + m->slices.starts[l->unit];
    rsp_transfer *next = l->transfers;
    for (int distance = 1; distance < rsp_group_degree(group); distance++) {
        int peer = (rsp_group_rank(group) + distance) % rsp_group_degree(group);
        rsp_range theirs = slice_of(&m->slices, l->unit, peer);
        int64_t own_bytes = rsp_length(own) * (int64_t)sizeof(float),
                their_bytes = rsp_length(theirs) * (int64_t)sizeof(float);
        if (sums) {
            RSP_TRY(rsp_start_receive(group, next++, peer, l->values + peer * rsp_length(own), own_bytes));
            RSP_TRY(rsp_start_send(group, next++, peer, l->gradients + theirs.start, their_bytes));
        } else {
            RSP_TRY(rsp_start_receive(group, next++, peer, l->values + theirs.start, their_bytes));
            RSP_TRY(rsp_start_send(group, next++, peer, own_values, own_bytes));
        }
    }
    if (!sums) memcpy(l->values + own.start, own_values, (size_t)rsp_length(own) * sizeof(float));
    return RSP_OK;
}

static void add_arrivals(sharded_model *m, const lane *l) {
    rsp_group *group = m->slices.group;
    rsp_range own = slice_of(&m->slices, l->unit, rsp_group_rank(group));
    for (int peer = 0; peer < rsp_group_degree(group); peer++)
        layer_kernels_for(m->cpu)->add(m->cpu, m->gradients + m->slices.starts[l->unit],
                                       peer == rsp_group_rank(group) ? l->gradients + own.start
                                                                     : l->values + peer * rsp_length(own),
                                       rsp_length(own));
}

static rsp_status finish_exchange(sharded_model *m, lane *l) {
    if (l->state != LANE_GATHERING && l->state != LANE_SUMMING) return RSP_OK;
    RSP_TRY(rsp_wait(m->slices.group, l->transfers, 2 * ((int64_t)rsp_group_degree(m->slices.group) - 1)));
    if (l->state == LANE_SUMMING) add_arrivals(m, l);
    l->state = l->state == LANE_GATHERING ? LANE_GATHERED : LANE_EMPTY;
    return RSP_OK;
}

static lane *lane_of(sharded_model *m, int64_t index) { return &m->lanes[lane_index(m->slices.all, index)]; }

static rsp_status take_lane(sharded_model *m, int64_t index) {
    lane *l = lane_of(m, index);
    if (l->unit == index && l->state != LANE_SUMMING) return RSP_OK;
    RSP_TRY(finish_exchange(m, l));
    l->unit = index, l->state = LANE_EMPTY;
    return RSP_OK;
}

rsp_status unit_prefetch(sharded_model *m, int64_t index) {
    lane *l = lane_of(m, index);
    if (is_alone(m)) return RSP_OK;
    RSP_TRY(take_lane(m, index));
    if (l->state != LANE_EMPTY) return RSP_OK;
    l->state = LANE_GATHERING;
    return start_exchange(m, l);
}

static rsp_status fill_lane(sharded_model *m, int64_t index, int parts) {
    lane *l = lane_of(m, index);
    RSP_TRY(parts & UNIT_VALUES ? unit_prefetch(m, index) : take_lane(m, index));
    if (parts & UNIT_GRADIENTS && !l->has_gradients) {
        clear_floats(m->cpu, l->gradients, m->slices.all->units.items[index].count);
        l->has_gradients = true;
    }
    return finish_exchange(m, l);
}

rsp_status unit_acquire(sharded_model *m, int64_t index, int parts, unit_view *view) {
    const lane *l = lane_of(m, index);
    int64_t start = m->slices.starts[index];
    if (!is_alone(m)) RSP_TRY(fill_lane(m, index, parts));
    *view = (unit_view){0};
    for (slot place = 0; place < SLOTS; place++) {
        rsp_range at = m->slices.all->units.items[index].slots[place];
        if (rsp_length(at) == 0) continue;
        if (parts & UNIT_VALUES)
            view->value[place] = (is_alone(m) ? m->values + start : l->values) + at.start;
        if (parts & UNIT_GRADIENTS)
            view->gradient[place] = (is_alone(m) ? m->gradients + start : l->gradients) + at.start;
    }
    return RSP_OK;
}

rsp_status unit_release_gradients(sharded_model *m, int64_t index) {
    lane *l = lane_of(m, index);
    if (is_alone(m)) return RSP_OK;
    l->state = LANE_SUMMING, l->has_gradients = false;
    return start_exchange(m, l);
}

rsp_status sharded_model_settle(sharded_model *m) {
    for (lane *l = m->lanes; l < m->lanes + MODEL_LANES; l++) {
        RSP_TRY(finish_exchange(m, l));
        l->state = LANE_EMPTY, l->has_gradients = false;
    }
    return RSP_OK;
}
