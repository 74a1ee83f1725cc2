/* Attention from its definition in the manual, one query at a time. */
#include "support/numbers.h"
#include "support/problem.h"

typedef struct place {
    int64_t document, index, position;
} place;

static place place_of(const problem *p, int64_t token) {
    place at = {0, token, 0};
    while (at.index >= p->lengths[at.document]) at.index -= p->lengths[at.document++];
    at.position = at.index;
    for (int64_t d = at.document; p->has_parents && p->parents[d] >= 0; d = p->parents[d])
        at.position += p->lengths[p->parents[d]];
    return at;
}

static bool documents_allow(const problem *p, int64_t query, int64_t key, int64_t *distance) {
    const rsp_mask_options *m = &p->mask;
    place q = place_of(p, query), k = place_of(p, key);
    *distance = k.position - q.position;
    int64_t ancestor = q.document;
    while (p->has_parents && ancestor > k.document) ancestor = p->parents[ancestor];
    if (ancestor != k.document) return false;
    if (m->window_left >= 0 && *distance < -m->window_left && k.position >= m->sink_tokens) return false;
    if (m->window_right >= 0 && *distance > m->window_right) return false;
    if (!m->causal || *distance <= 0) return true;
    return (p->has_prefixes && k.index < p->prefixes[k.document]) ||
           (m->block > 0 && k.position / m->block == q.position / m->block);
}

static bool slices_allow(const problem *p, int64_t query, int64_t key, int64_t *distance) {
    for (const rsp_slice *s = p->slices; s < p->slices + p->slice_count; s++) {
        *distance = key - query + s->offset;
        if (s->q0 <= query && query < s->q1 && s->k0 <= key && key < s->k1 && s->lo <= key - query &&
            key - query <= s->hi)
            return true;
    }
    return false;
}

static bool sees(const problem *p, int64_t query, int64_t key, int64_t *distance) {
    return (p->has_slices ? slices_allow : documents_allow)(p, query, key, distance) &&
           (!p->predicate || p->predicate(NULL, query, key));
}

bool reference_sees(const problem *p, int64_t query, int64_t key) {
    return sees(p, query, key, &(int64_t){0});
}

static uint64_t splitmix(uint64_t z) {
    z += 0x9e3779b97f4a7c15U;
    z ^= z >> 30, z *= 0xbf58476d1ce4e5b9U;
    z ^= z >> 27, z *= 0x94d049bb133111ebU;
    return z ^ z >> 31;
}

static uint32_t murmur(uint32_t h) {
    h ^= h >> 16, h *= 0x85ebca6bU;
    h ^= h >> 13, h *= 0xc2b2ae35U;
    return h ^ h >> 16;
}

static double dropout_factor(const rsp_scores *scores, int64_t head, int64_t query, int64_t key) {
    if (scores->dropout == 0) return 1;
    uint64_t row = splitmix(splitmix(splitmix(scores->dropout_seed) ^ (uint64_t)head) ^ (uint64_t)query);
    uint32_t draw = murmur(murmur((uint32_t)row + (uint32_t)key) ^ (uint32_t)(row >> 32));
    return draw < floor(scores->dropout * 0x1p32) ? 0 : 1 / (1 - (double)scores->dropout);
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add_multiple(double *restrict to, double factor, const double *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

typedef struct pair {
    int64_t key, distance;
    double score, slope, weight, d_weight;
} pair;

static void attend_one(const problem *p, answer *a, int64_t query, int64_t head, pair *pairs, int64_t count) {
    const rsp_scores *o = &p->scores;
    int64_t dim = p->shape.dim, value_dim = p->shape.value_dim, kv_heads = p->shape.kv_heads;
    int64_t row = query * p->shape.heads + head, kv_head = head / (p->shape.heads / kv_heads);
    double scale = isnan(o->scale) ? 1 / sqrt((double)dim) : o->scale,
           sink = o->sinks ? o->sinks[head] : -INFINITY, top = sink;
    for (pair *x = pairs; x < pairs + count; x++) {
        x->score = scale * dot(p->q + row * dim, p->k + (x->key * kv_heads + kv_head) * dim, dim);
        x->slope = o->softcap > 0 ? scale / pow(cosh(x->score / o->softcap), 2) : scale;
        if (o->softcap > 0) x->score = o->softcap * tanh(x->score / o->softcap);
        if (o->alibi_slopes) x->score -= o->alibi_slopes[head] * fabs((double)x->distance);
        if (o->bias)
            x->score +=
                o->bias[head * o->bias_strides[0] + query * o->bias_strides[1] + x->key * o->bias_strides[2]];
        top = fmax(top, x->score);
    }
    a->lse[row] = top;
    if (top == -INFINITY) return;
    double sum = exp(sink - top), shared = p->d_lse ? p->d_lse[row] : 0;
    for (pair *x = pairs; x < pairs + count; x++) sum += x->weight = exp(x->score - top);
    a->lse[row] = top + log(sum);
    for (pair *x = pairs; x < pairs + count; x++) {
        int64_t at = (x->key * kv_heads + kv_head) * value_dim;
        double kept = dropout_factor(o, head, query, x->key);
        x->weight /= sum;
        add_multiple(a->out + row * value_dim, x->weight * kept, p->v + at, value_dim);
        add_multiple(a->dv + at, x->weight * kept, p->d_out + row * value_dim, value_dim);
        x->d_weight = kept * dot(p->d_out + row * value_dim, p->v + at, value_dim);
        shared -= x->weight * x->d_weight;
    }
    a->d_sinks[head] += exp(sink - top) / sum * shared;
    for (pair *x = pairs; x < pairs + count; x++) {
        int64_t at = (x->key * kv_heads + kv_head) * dim;
        double d_product = x->weight * (x->d_weight + shared) * x->slope;
        add_multiple(a->dq + row * dim, d_product, p->k + at, dim);
        add_multiple(a->dk + at, d_product, p->q + row * dim, dim);
    }
}

answer reference_answer(const problem *p) {
    answer a = answer_for(p);
    pair *pairs = zeros(p->tokens, sizeof *pairs);
    for (int64_t query = 0; query < p->tokens; query++) {
        int64_t count = 0;
        for (int64_t key = 0; key < p->tokens; key++)
            if (sees(p, query, key, &pairs[count].distance)) pairs[count++].key = key;
        for (int64_t head = 0; head < p->shape.heads; head++) attend_one(p, &a, query, head, pairs, count);
    }
    free(pairs);
    return a;
}
