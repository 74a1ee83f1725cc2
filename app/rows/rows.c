#include "rows/rows.h"

enum { MOST_SUMMARIZED_PIECES = 1 << 17 };

rsp_status packer_init(packer *p, const inventory *from) {
    *p = (packer){.inventory = from};
    RSP_TRY(RSP_NEW(p->positions, from->sources.count));
    return RSP_NEW(p->orders, from->sources.count);
}

void packer_free(packer *p) {
    for (int64_t i = 0; p->orders && i < p->inventory->sources.count; i++) free(p->orders[i].families);
    free(p->orders);
    free(p->positions);
    free(p->pieces.items);
    free(p->rows.items);
}

int64_t packer_order_bytes(const inventory *from) {
    return from->packing.in_order ? 0 : from->pieces * (int64_t)sizeof(uint32_t);
}

/* Pieces */

/* Fisher and Yates's, from the inside out. Checkpoints rely on this order. */
static rsp_status shuffle(packer *p, int64_t which) {
    shuffled_pass *order = &p->orders[which];
    int64_t pass = p->positions[which].pass, count = p->inventory->sources.items[which].family_count;
    if (p->inventory->packing.in_order || (order->families && order->pass == pass)) return RSP_OK;
    if (!order->families) RSP_TRY(RSP_NEW(order->families, count));
    order->pass = pass;
    uint64_t key =
        rsp_hash(rsp_hash((uint64_t)which << 48, (uint64_t)p->inventory->packing.seed), (uint64_t)pass);
    for (int64_t i = 0; i < count; i++) {
        uint64_t place = rsp_hash(key, (uint64_t)i) % (uint64_t)(i + 1);
        order->families[i] = order->families[place];
        order->families[place] = (uint32_t)i;
    }
    return RSP_OK;
}

/* The source that is furthest behind its share of the tokens. */
static int64_t next_source(const packer *p) {
    const source *sources = p->inventory->sources.items;
    int64_t next = 0;
    for (int64_t i = 1; i < p->inventory->sources.count; i++)
        if ((double)p->positions[i].tokens / sources[i].weight <
            (double)p->positions[next].tokens / sources[next].weight)
            next = i;
    return next;
}

/* A source's next piece, and its position once that is taken. */
static rsp_status peek(packer *p, int64_t which, piece *next, data_position *after) {
    const source *from = &p->inventory->sources.items[which];
    data_position at = p->positions[which];
    int64_t members;
    RSP_TRY(shuffle(p, which));
    const uint32_t *order = p->orders[which].families;
    RSP_TRY(
        inventory_piece(p->inventory, from, order ? order[at.family] : at.family, at.member, next, &members));
    at.tokens += rsp_length(next->tokens);
    if (++at.member == members) at.member = 0, at.family++;
    if (at.family == from->family_count) at.family = 0, at.pass++;
    *after = at;
    return RSP_OK;
}

bool packer_ended_pass(const packer *p) {
    return !inventory_blends(p->inventory) && p->positions->family == 0 && p->positions->member == 0;
}

/* Rows */

static int64_t find_holder(const packer *p, const row *open, const piece *next) {
    for (int64_t behind = 1; next->prompt > 0 && behind <= open->piece_count; behind++) {
        const piece *other = &p->pieces.items[p->pieces.count - behind];
        if (other->data == next->data && other->record.eldest == next->record.eldest)
            return behind + other->behind_holder;
    }
    return 0;
}

/* A row ends when the next piece does not fit. A prompt that the row has takes no room again. */
static rsp_status pack_row(packer *p, row *made) {
    *made = (row){0};
    do {
        piece next;
        data_position after;
        int64_t which = next_source(p);
        RSP_TRY(peek(p, which, &next, &after));
        next.behind_holder = find_holder(p, made, &next);
        int64_t tokens = rsp_length(next.tokens) - (next.behind_holder ? next.prompt : 0);
        if (made->tokens + tokens > p->inventory->packing.seq_len) break;
        RSP_TRY(RSP_PUSH(p->pieces, next));
        made->piece_count++, made->tokens += tokens;
        p->positions[which] = after;
    } while (!packer_ended_pass(p));
    return RSP_OK;
}

static rsp_status count_targets(const piece *p, int64_t *targets) {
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
    p->pieces.count = p->rows.count = 0;
    if (p->inventory->tokens == 0) return RSP_OK;
    do {
        row made;
        RSP_TRY(pack_row(p, &made));
        RSP_TRY(RSP_PUSH(p->rows, made));
    } while (p->rows.count < p->inventory->packing.rows_per_step && !packer_ended_pass(p));
    const piece *next = p->pieces.items;
    for (row *r = p->rows.items; r < p->rows.items + p->rows.count; r++)
        for (r->pieces = next; next < r->pieces + r->piece_count; next++)
            RSP_TRY(count_targets(next, &r->targets));
    return RSP_OK;
}

/* Figures */

static rsp_status summarize(packer *p, packing_summary *summary) {
    int64_t taken = 0, all = p->inventory->tokens;
    for (int64_t pieces = 0; taken < all && pieces < MOST_SUMMARIZED_PIECES; pieces += p->pieces.count) {
        row made;
        p->pieces.count = 0;
        RSP_TRY(pack_row(p, &made));
        summary->rows++, summary->tokens += made.tokens;
        for (int64_t i = 0; i < p->pieces.count; i++) taken += rsp_length(p->pieces.items[i].tokens);
    }
    if (taken >= all) return RSP_OK;
    double more = (double)all / (double)taken;
    *summary = (packing_summary){(int64_t)((double)summary->rows * more),
                                 (int64_t)((double)summary->tokens * more), true};
    return RSP_OK;
}

rsp_status packing_summarize(const inventory *from, packing_summary *summary) {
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
    for (const piece *p = whole->pieces; p < whole->pieces + whole->piece_count; p++)
        pairs += pairs_of(rsp_length(p->tokens), window) - pairs_of(p->behind_holder ? p->prompt : 0, window);
    return pairs;
}
