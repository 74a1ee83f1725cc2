/* Shuffles and blends samples, packs them into rows, and fetches a row's tokens. */
#include "packing/rows.h"

enum { MOST_SUMMARIZED_SAMPLES = 1 << 17 };

rsp_status packer_init(packer *p, const dataset *from) {
    *p = (packer){.dataset = from};
    RSP_TRY(RSP_NEW(p->positions, from->sources.count));
    return RSP_NEW(p->orders, from->sources.count);
}

void packer_free(packer *p) {
    for (int64_t i = 0; p->orders && i < p->dataset->sources.count; i++) free(p->orders[i].groups);
    free(p->orders);
    free(p->positions);
    free(p->samples.items);
    free(p->rows.items);
}

int64_t packer_order_bytes(const dataset *from) {
    return from->packing.in_order ? 0 : from->samples * (int64_t)sizeof(uint32_t);
}

/* The order of samples */

/* The inside-out Fisher-Yates shuffle. Checkpoints rely on this order. */
static rsp_status shuffle(packer *p, int64_t which) {
    shuffled_epoch *order = &p->orders[which];
    int64_t epoch = p->positions[which].epoch, count = p->dataset->sources.items[which].group_count;
    if (p->dataset->packing.in_order || (order->groups && order->epoch == epoch)) return RSP_OK;
    if (!order->groups) RSP_TRY(RSP_NEW(order->groups, count));
    order->epoch = epoch;
    uint64_t key =
        rsp_hash(rsp_hash((uint64_t)which << 48, (uint64_t)p->dataset->packing.seed), (uint64_t)epoch);
    for (int64_t i = 0; i < count; i++) {
        uint64_t place = rsp_hash(key, (uint64_t)i) % (uint64_t)(i + 1);
        order->groups[i] = order->groups[place];
        order->groups[place] = (uint32_t)i;
    }
    return RSP_OK;
}

/* The source that is furthest behind its share of the tokens. */
static int64_t next_source(const packer *p) {
    const source *sources = p->dataset->sources.items;
    int64_t next = 0;
    for (int64_t i = 1; i < p->dataset->sources.count; i++)
        if ((double)p->positions[i].tokens / sources[i].weight <
            (double)p->positions[next].tokens / sources[next].weight)
            next = i;
    return next;
}

/* Returns a source's next sample, and the source's position after it. */
static rsp_status peek(packer *p, int64_t which, sample *next, data_position *after) {
    const source *from = &p->dataset->sources.items[which];
    data_position at = p->positions[which];
    int64_t members;
    RSP_TRY(shuffle(p, which));
    const uint32_t *order = p->orders[which].groups;
    RSP_TRY(dataset_sample(p->dataset, from, order ? order[at.group] : at.group, at.member, next, &members));
    at.tokens += rsp_length(next->tokens);
    if (++at.member == members) at.member = 0, at.group++;
    if (at.group == from->group_count) at.group = 0, at.epoch++;
    *after = at;
    return RSP_OK;
}

bool packer_ended_epoch(const packer *p) {
    return !dataset_blends(p->dataset) && p->positions->group == 0 && p->positions->member == 0;
}

/* Rows */

static int64_t find_shared_prompt(const packer *p, const row *open, const sample *next) {
    for (int64_t behind = 1; next->prompt > 0 && behind <= open->sample_count; behind++) {
        const sample *other = &p->samples.items[p->samples.count - behind];
        if (other->data == next->data && other->record.first_with_prompt == next->record.first_with_prompt)
            return behind + other->prompt_distance;
    }
    return 0;
}

/* A row ends when the next sample does not fit. A prompt that is already in the row takes no more space. */
static rsp_status pack_row(packer *p, row *made) {
    *made = (row){0};
    do {
        sample next;
        data_position after;
        int64_t which = next_source(p);
        RSP_TRY(peek(p, which, &next, &after));
        next.prompt_distance = find_shared_prompt(p, made, &next);
        int64_t tokens = rsp_length(next.tokens) - (next.prompt_distance ? next.prompt : 0);
        if (made->tokens + tokens > p->dataset->packing.seq_len) break;
        RSP_TRY(RSP_PUSH(p->samples, next));
        made->sample_count++, made->tokens += tokens;
        p->positions[which] = after;
    } while (!packer_ended_epoch(p));
    return RSP_OK;
}

static rsp_status count_targets(const sample *p, int64_t *targets) {
    enum { CHUNK = 4096 };
    *targets += rsp_length(p->targets);
    for (int64_t at = p->targets.start; p->record.has_labels && at < p->targets.end; at += CHUNK) {
        int32_t labels[CHUNK];
        rsp_range chunk = {at, rsp_min(at + CHUNK, p->targets.end)};
        RSP_TRY(corpus_labels(p->data, &p->record, chunk, labels));
        for (int64_t i = 0; i < rsp_length(chunk); i++) *targets -= labels[i] == NO_LABEL;
    }
    return RSP_OK;
}

rsp_status packer_next_step(packer *p) {
    p->samples.count = p->rows.count = 0;
    if (p->dataset->tokens == 0) return RSP_OK;
    do {
        row made;
        RSP_TRY(pack_row(p, &made));
        RSP_TRY(RSP_PUSH(p->rows, made));
    } while (p->rows.count < p->dataset->packing.rows_per_step && !packer_ended_epoch(p));
    const sample *next = p->samples.items;
    for (row *r = p->rows.items; r < p->rows.items + p->rows.count; r++)
        for (r->samples = next; next < r->samples + r->sample_count; next++)
            RSP_TRY(count_targets(next, &r->targets));
    return RSP_OK;
}

/* Statistics */

static rsp_status summarize(packer *p, packing_summary *summary) {
    int64_t taken = 0, all = p->dataset->tokens;
    for (int64_t samples = 0; taken < all && samples < MOST_SUMMARIZED_SAMPLES; samples += p->samples.count) {
        row made;
        p->samples.count = 0;
        RSP_TRY(pack_row(p, &made));
        summary->rows++, summary->tokens += made.tokens;
        for (int64_t i = 0; i < p->samples.count; i++) taken += rsp_length(p->samples.items[i].tokens);
    }
    if (taken >= all) return RSP_OK;
    double more = (double)all / (double)taken;
    *summary = (packing_summary){(int64_t)((double)summary->rows * more),
                                 (int64_t)((double)summary->tokens * more), true};
    return RSP_OK;
}

rsp_status packing_summarize(const dataset *from, packing_summary *summary) {
    packer p;
    *summary = (packing_summary){0};
    rsp_status status = packer_init(&p, from);
    if (status == RSP_OK) status = summarize(&p, summary);
    packer_free(&p);
    return status;
}

static int64_t pairs_of(int64_t tokens, int64_t window) {
    int64_t ramp = window > 0 ? rsp_min(tokens, window) : tokens;
    return ramp * (ramp + 1) / 2 + (tokens - ramp) * ramp;
}

int64_t row_pairs(const row *whole, int64_t window) {
    int64_t pairs = 0;
    for (const sample *p = whole->samples; p < whole->samples + whole->sample_count; p++)
        pairs +=
            pairs_of(rsp_length(p->tokens), window) - pairs_of(p->prompt_distance ? p->prompt : 0, window);
    return pairs;
}

/* A row's tokens */

static rsp_status fetch_sample(row_content *c, const sample *p, bool ignores_labels) {
    rsp_range held = {p->tokens.start + (p->prompt_distance ? p->prompt : 0), p->tokens.end};
    int64_t entry = c->targets.count, entries = rsp_length(p->targets);
    RSP_TRY(RSP_RESERVE(c->ids, rsp_length(held) + 1));
    RSP_TRY(corpus_ids(p->data, &p->record, held, c->ids.items + c->ids.count));
    c->ids.count += rsp_length(held);
    RSP_TRY(RSP_RESERVE(c->targets, entries + 1));
    RSP_TRY((ignores_labels ? corpus_ids : corpus_labels)(p->data, &p->record, p->targets,
                                                          c->targets.items + entry));
    c->targets.count += entries;
    for (policy which = 0; which < POLICIES; which++) {
        if (!p->record.has_logprobs[which]) continue;
        RSP_TRY(RSP_RESERVE(c->logprobs[which], c->targets.count + 1));
        RSP_TRY(corpus_logprobs(p->data, &p->record, which, p->targets, c->logprobs[which].items + entry));
    }
    return RSP_OK;
}

rsp_status row_content_fetch(row_content *content, const row *whole, bool ignores_labels) {
    content->ids.count = content->targets.count = 0;
    for (int64_t i = 0; i < whole->sample_count; i++)
        RSP_TRY(fetch_sample(content, &whole->samples[i], ignores_labels));
    return RSP_OK;
}

void row_content_free(row_content *content) {
    free(content->ids.items);
    free(content->targets.items);
    for (policy which = 0; which < POLICIES; which++) free(content->logprobs[which].items);
}
