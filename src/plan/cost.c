/* Predicts the seconds of forward plus backward from exact counts of pairs and keys; docs/planner.md has the
 * formulas. It uses only arithmetic that IEEE 754 defines to the bit, so every rank makes the same choice. */
#include "plan/cost.h"

#include <math.h>

#include "base/half.h"
#include "plan/traffic.h"

/* A key comes twice and its gradient goes back once. Each is an exchange of its own. */
enum { TRIPS = 3 };

/* The slowest group's seconds in one ring step. */
typedef struct step_time {
    double computing, fetching;
} step_time;

/* One Ulysses group. Its keys are counted twice: [false] between nodes, and [true] inside one. */
typedef struct group_load {
    int64_t node;         /* negative, and no other group's, if it spans several */
    double local, remote; /* seconds on its own keys, and on others */
    int64_t keys_in[2], keys_out[2];
} group_load;

struct rsp_cost_model {
    const rsp_shape *shape;
    const rsp_nodes *nodes;
    rsp_traffic traffic;
    rsp_plan_options options;
    rsp_ulysses_groups groups;
    int64_t surveyed_size; /* the Ulysses degree for which the next two are filled in, or 0 */
    group_load *loads;
    step_time *by_distance;
    int64_t *exported; /* by owner: how often its keys leave its node under relay */
    int64_t *imported; /* by node */
};

static double larger(double a, double b) { return a > b ? a : b; }

static double head_pair_seconds(const rsp_shape *shape, const rsp_plan_options *options) {
    return (rsp_pair_flops(shape, false) + rsp_pair_flops(shape, true)) / options->flops;
}

/* Keys travel in their own type, and gradients in fp32. */
static double key_bytes(const rsp_shape *shape, int64_t kv_heads) {
    return (double)(kv_heads * (shape->dim + shape->value_dim) * (2 * rsp_type_bytes(shape->type) + 4));
}

/* Filling and draining the pipeline takes about two of a stage's hops, and merging a stage's output costs a
 * query about half a tile of keys. The least sum is at a square root. Short chunks make poor messages, so
 * past some number of them nodes take turns. So they do to keep a stage's keys within some shards. */
rsp_relay_stages rsp_choose_relay_stages(rsp_crossing crossing, const rsp_layout *layout,
                                         const rsp_shape *shape, const rsp_plan_options *options,
                                         const rsp_nodes *nodes) {
    enum { MERGING_KEYS = 64, SHORTEST_CHUNK = 256, MOST_STAGE_SHARDS = 8 };
    int64_t shard = rsp_max(layout->largest_shard, 1), most_chunks = rsp_max(shard / SHORTEST_CHUNK, 1);
    double bytes = key_bytes(shape, shape->kv_heads), waits = TRIPS * options->latency;
    double far = (double)crossing.of_a_link * bytes / options->bandwidth;
    double links = larger(far, (double)crossing.of_a_rank * bytes / options->node_bandwidth);
    double pair = (double)shape->heads * head_pair_seconds(shape, options),
           merging = (double)(shard * MERGING_KEYS) * pair;
    int64_t for_speed =
        (int64_t)fmin(ceil(sqrt((far + links) / (merging + waits))), (double)(most_chunks * nodes->count));
    int64_t for_memory =
        rsp_divide_up(rsp_max(crossing.of_a_node, crossing.of_a_rank), MOST_STAGE_SHARDS * shard);
    int64_t chunks = rsp_clamp(rsp_max(for_speed, for_memory), 1, most_chunks);
    int64_t turns =
        rsp_clamp(rsp_max(for_speed / chunks, rsp_divide_up(for_memory, chunks)), 1, nodes->count);
    double hop = links / 2 / (double)(chunks * turns) + waits;
    return (rsp_relay_stages){chunks, turns, (int64_t)fmin(hop / pair, 0x1p62)};
}

static double most_heads(const rsp_cost_model *m, rsp_range members) {
    return (double)rsp_divide_up(m->shape->heads, rsp_length(members));
}

static double bytes_per_key(const rsp_cost_model *m, rsp_range members) {
    int64_t heads = 0;
    for (int64_t rank = members.start; rank < members.end; rank++)
        heads = rsp_max(heads, rsp_length(rsp_kv_heads_of(&m->groups, m->shape, rank)));
    return key_bytes(m->shape, heads);
}

/* Of so many bytes between a rank and the members of a group, each link carries its members' share. */
static double group_seconds(const rsp_cost_model *m, rsp_range members, double bytes) {
    int64_t size = rsp_length(members), fewest_near = size;
    for (int64_t first = members.start, end = first; first < members.end; first = end) {
        while (end < members.end && m->nodes->of[end] == m->nodes->of[first]) end++;
        fewest_near = rsp_min(fewest_near, end - first);
    }
    return bytes / (double)size *
           larger((double)(size - fewest_near) / m->options.bandwidth,
                  (double)(fewest_near - 1) / m->options.node_bandwidth);
}

/* Q travels twice; dQ, the output and its gradient once. No computing overlaps this. */
static double all_to_all_seconds(const rsp_cost_model *m, rsp_range members) {
    enum { EXCHANGES = 7 };
    if (rsp_length(members) == 1) return 0;
    int64_t bytes = (3 * m->shape->dim + 2 * m->shape->value_dim) * rsp_type_bytes(m->shape->type);
    double tokens = (double)rsp_tokens_of(m->traffic.layout, members);
    return group_seconds(m, members, tokens * most_heads(m, members) * (double)bytes) +
           EXCHANGES * m->options.latency;
}

/* No schedule is faster than its busiest group. This is cheap, and most candidates lose on it alone. */
static rsp_status least_seconds(rsp_cost_model *m, double *seconds) {
    rsp_traffic *t = &m->traffic;
    *seconds = 0;
    for (int64_t group = 0; group < m->groups.count; group++) {
        rsp_range members = rsp_members(&m->groups, group);
        RSP_TRY(rsp_blocks_of(t->mask, t->layout, members, &t->blocks));
        int64_t pairs = 0;
        for (int64_t i = 0; i < t->blocks.count; i++) pairs += rsp_block_work(&t->blocks.items[i]);
        double computing = (double)pairs * most_heads(m, members) * head_pair_seconds(m->shape, &m->options);
        *seconds = larger(*seconds, all_to_all_seconds(m, members) + computing);
    }
    return RSP_OK;
}

static void add_group(rsp_cost_model *m, int64_t group) {
    const rsp_traffic *t = &m->traffic;
    rsp_range members = rsp_members(&m->groups, group);
    double per_pair = most_heads(m, members) * head_pair_seconds(m->shape, &m->options),
           bytes = bytes_per_key(m, members);
    const double per_key[2] = {bytes / m->options.bandwidth, bytes / m->options.node_bandwidth};
    group_load *own = &m->loads[group];
    for (int64_t i = 0; i < t->owner_count; i++) {
        int64_t owner = t->owners[i], keys = t->loads[owner].keys;
        bool is_near = m->loads[owner].node == own->node;
        /* An owner sends to each member, so one that has more than its share of the keys is the slowest. */
        double on_a_link = (double)rsp_max(keys, t->loads[owner].most_of_a_rank * rsp_length(members));
        step_time time = {(double)t->loads[owner].pairs * per_pair,
                          owner == group ? group_seconds(m, members, on_a_link * bytes)
                                         : on_a_link * per_key[is_near]};
        step_time *slowest =
            &m->by_distance[group >= owner ? group - owner : group - owner + m->groups.count];
        *slowest =
            (step_time){larger(slowest->computing, time.computing), larger(slowest->fetching, time.fetching)};
        *(owner == group ? &own->local : &own->remote) += time.computing;
        if (owner != group) own->keys_in[is_near] += keys, m->loads[owner].keys_out[is_near] += keys;
    }
}

static rsp_status survey_groups(rsp_cost_model *m) {
    rsp_traffic *t = &m->traffic;
    if (m->surveyed_size == m->groups.size) return RSP_OK;
    for (int64_t group = 0; group < m->groups.count; group++) {
        rsp_range members = rsp_members(&m->groups, group);
        m->loads[group] = (group_load){.node = m->nodes->of[members.start]};
        m->by_distance[group] = (step_time){0, 0};
        for (int64_t rank = members.start; rank < members.end; rank++)
            if (m->nodes->of[rank] != m->loads[group].node) m->loads[group].node = -1 - group;
    }
    for (int64_t group = 0; group < m->groups.count; group++) {
        RSP_TRY(rsp_blocks_of(t->mask, t->layout, rsp_members(&m->groups, group), &t->blocks));
        RSP_TRY(rsp_traffic_count_keys(t, m->groups.size));
        rsp_traffic_count_pairs(t);
        add_group(m, group);
    }
    m->surveyed_size = m->groups.size;
    return RSP_OK;
}

/* A ring step's keys arrive during the step before. Their gradients are about half of the bytes, and return
 * during the step after. A rank's own keys come first, but for about a third of their time, which comes last.
 */
static double ring_seconds(const rsp_cost_model *m, double chunks) {
    double own = m->by_distance[0].computing / (double)m->groups.size, hiding = own * 2 / 3;
    double seconds = 0, last = 0, returning = 0;
    for (int64_t group = 0; group < m->groups.count; group++)
        seconds = larger(seconds, all_to_all_seconds(m, rsp_members(&m->groups, group)));
    for (int64_t step = m->groups.size == 1; step < m->groups.count; step++) {
        step_time time = m->by_distance[rsp_ring_distance(&m->groups, step)];
        double half = time.fetching > 0 ? (time.fetching + TRIPS * chunks * m->options.latency) / 2 : 0;
        seconds += larger(hiding, half + returning);
        hiding = time.computing - (step == 0 ? own : 0), returning = last, last = half;
    }
    return seconds + larger(hiding, returning + last - last / chunks) + larger(own / 3, last / chunks);
}

/* Every rank that fetches has to wait for the busiest link. */
static double gather_seconds(const rsp_cost_model *m, double chunks) {
    const group_load *end = m->loads + m->groups.count;
    double fetching = 0, seconds = 0, bytes = key_bytes(m->shape, m->shape->kv_heads);
    for (const group_load *g = m->loads; g < end; g++)
        fetching = larger(
            fetching,
            bytes * larger((double)rsp_max(g->keys_in[false], g->keys_out[false]) / m->options.bandwidth,
                           (double)rsp_max(g->keys_in[true], g->keys_out[true]) / m->options.node_bandwidth));
    double chunk = fetching / chunks + TRIPS * m->options.latency;
    for (const group_load *g = m->loads; g < end; g++)
        seconds =
            larger(seconds, g->remote > 0 ? larger(g->local, chunk) + larger(g->remote, (chunks - 1) * chunk)
                                          : g->local);
    return seconds;
}

static rsp_status survey_nodes(rsp_cost_model *m, rsp_crossing *crossing) {
    rsp_traffic *t = &m->traffic;
    const rsp_nodes *nodes = m->nodes;
    memset(m->exported, 0, (size_t)nodes->degree * sizeof *m->exported);
    for (int64_t node = 0; node < nodes->count; node++) {
        int64_t keys = 0;
        RSP_TRY(rsp_blocks_of_node(t->mask, t->layout, nodes, node, &t->blocks));
        RSP_TRY(rsp_traffic_count_keys(t, 1));
        for (int64_t i = 0; i < t->owner_count; i++) {
            int64_t owner = t->owners[i], more = nodes->of[owner] == node ? 0 : t->loads[owner].keys;
            keys += more, m->exported[owner] += more;
        }
        m->imported[node] = keys;
        rsp_crossing_add(crossing, keys, rsp_node_size(nodes, node));
    }
    return RSP_OK;
}

/* On a link that carries keys both ways at once. Backward's keys share it with the gradients of the other
 * way's. */
static double two_way_bytes(const rsp_shape *shape, int64_t in, int64_t out) {
    double keys = (double)(shape->kv_heads * (shape->dim + shape->value_dim) * rsp_type_bytes(shape->type));
    return (double)rsp_max(in, out) * (key_bytes(shape, shape->kv_heads) - keys) +
           (double)rsp_min(in, out) * keys;
}

/* The busiest links' seconds under relay, between nodes and inside one. */
static void relay_links(const rsp_cost_model *m, double *far, double *near) {
    const rsp_nodes *nodes = m->nodes;
    *far = *near = 0;
    for (int64_t node = 0; node < nodes->count; node++) {
        int64_t size = rsp_node_size(nodes, node), exported = 0, foreign = 0;
        for (int64_t i = 0; i < size; i++) {
            exported += m->exported[rsp_node_rank(nodes, node, i)];
            foreign += m->loads[rsp_node_rank(nodes, node, i)].keys_in[false];
        }
        *far = larger(*far, two_way_bytes(m->shape, m->imported[node], exported) / (double)size /
                                m->options.bandwidth);
        for (int64_t i = 0; i < size; i++) {
            int64_t rank = rsp_node_rank(nodes, node, i), spread = m->exported[rank] - exported / size;
            const group_load *g = &m->loads[rank];
            int64_t in = g->keys_in[true] + g->keys_in[false] * (size - 1) / size + rsp_max(-spread, 0);
            int64_t out = g->keys_out[true] + (foreign - g->keys_in[false]) / size + rsp_max(spread, 0);
            *near = larger(*near, two_way_bytes(m->shape, in, out) / m->options.node_bandwidth);
        }
    }
}

/* Stages differ, so two things that take about as long do not hide each other wholly. */
static double overlapped(double a, double b) { return sqrt(sqrt(a * a * a * a + b * b * b * b)); }

/* A pipeline: its slowest part for all stages, and the others for one. Own keys need not wait for it, and
 * hide most of that one stage. */
static rsp_status relay_seconds(rsp_cost_model *m, int64_t fewest_chunks, double *seconds) {
    rsp_crossing crossing = {0};
    double computing = 0, remote = 0, far, near;
    RSP_TRY(survey_nodes(m, &crossing));
    for (const group_load *g = m->loads; g < m->loads + m->groups.count; g++) {
        computing = larger(computing, g->local + g->remote), remote = larger(remote, g->remote);
        crossing.of_a_rank = rsp_max(crossing.of_a_rank, g->keys_in[false] + g->keys_in[true]);
    }
    rsp_relay_stages chosen =
        rsp_choose_relay_stages(crossing, m->traffic.layout, m->shape, &m->options, m->nodes);
    double stages = (double)(rsp_max(chosen.chunks, fewest_chunks) * chosen.turns),
           waits = TRIPS * m->options.latency;
    relay_links(m, &far, &near);
    double links = larger(far, near) / stages + waits, work = remote / stages;
    double filling = far > 0 ? far / stages + 2 * waits : 0;
    double after_own_keys = overlapped(computing, stages * links + filling) + (links + filling) / 8;
    *seconds =
        larger(after_own_keys, stages * overlapped(links, work) + (links < work ? links : work) + filling);
    return RSP_OK;
}

rsp_status rsp_estimate_seconds(rsp_cost_model *m, const rsp_plan_options *options, double bound,
                                rsp_estimate *estimate) {
    m->options = *options, m->groups = rsp_ulysses_groups_of(m->nodes, options);
    *estimate = (rsp_estimate){INFINITY, 0};
    double least = 0;
    if (bound < INFINITY) RSP_TRY(least_seconds(m, &least));
    if (least >= bound) return RSP_OK;
    RSP_TRY(survey_groups(m));
    for (const group_load *g = m->loads; g < m->loads + m->groups.count; g++)
        estimate->gathered_keys =
            rsp_max(estimate->gathered_keys,
                    rsp_max(g->keys_in[false] + g->keys_in[true], g->keys_out[false] + g->keys_out[true]));
    int64_t chunks = rsp_chunks_for(&m->groups, m->traffic.layout, m->shape, options->key_budget, true);
    if (m->groups.relayed) return relay_seconds(m, chunks, &estimate->seconds);
    estimate->seconds =
        m->groups.all_at_once ? gather_seconds(m, (double)chunks) : ring_seconds(m, (double)chunks);
    return RSP_OK;
}

rsp_status rsp_cost_model_create(const rsp_mask *mask, const rsp_layout *layout, const rsp_shape *shape,
                                 const rsp_nodes *nodes, rsp_cost_model **model) {
    RSP_TRY(RSP_NEW(*model, 1));
    rsp_cost_model *m = *model;
    m->shape = shape, m->nodes = nodes;
    RSP_TRY(RSP_NEW(m->loads, layout->degree));
    RSP_TRY(RSP_NEW(m->by_distance, layout->degree));
    RSP_TRY(RSP_NEW(m->exported, layout->degree));
    RSP_TRY(RSP_NEW(m->imported, nodes->count));
    return rsp_traffic_init(&m->traffic, mask, layout);
}

void rsp_cost_model_destroy(rsp_cost_model *model) {
    if (!model) return;
    rsp_traffic_free(&model->traffic);
    free(model->loads);
    free(model->by_distance);
    free(model->exported);
    free(model->imported);
    free(model);
}
