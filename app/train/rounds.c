#include "train/rounds.h"

#include "base/sorted.h"
#include "model/decoder.h"

typedef struct load {
    double work;
    int64_t tokens;
} load;

static int heaviest_first(const void *left, const void *right) {
    const dealt_row *a = left, *b = right;
    if (a->work != b->work) return a->work > b->work ? -1 : 1;
    return (a->whole > b->whole) - (a->whole < b->whole);
}

static int by_round(const void *left, const void *right) {
    const dealt_row *a = left, *b = right;
    return a->round != b->round ? (a->round > b->round) - (a->round < b->round) : heaviest_first(a, b);
}

static void give(dealt_row *to_deal, int64_t round, int64_t replica, load *loads) {
    to_deal->round = round, to_deal->replica = replica;
    loads[replica].work += to_deal->work, loads[replica].tokens += to_deal->whole->tokens;
}

/* The least loaded that has room, and would still end no later than replica 0. Else 0. */
static int64_t find_waiting(const dealt_row *light, const load *loads, int64_t replicas,
                            int64_t most_tokens) {
    int64_t found = 0;
    for (int64_t i = 1; i < replicas; i++)
        if (loads[i].tokens + light->whole->tokens <= most_tokens &&
            loads[i].work + light->work <= loads[0].work && loads[i].work < loads[found].work)
            found = i;
    return found;
}

static void deal(rounds *r, load *loads, int64_t replicas, int64_t most_tokens) {
    dealt_row *heavy = r->dealt.items, *end = heavy + r->dealt.count;
    for (r->count = 0; heavy < end; r->count++) {
        memset(loads, 0, (size_t)replicas * sizeof *loads);
        for (int64_t replica = 0; replica < replicas && heavy < end; replica++)
            give(heavy++, r->count, replica, loads);
        for (int64_t replica;
             heavy < end && (replica = find_waiting(end - 1, loads, replicas, most_tokens)) > 0;)
            give(--end, r->count, replica, loads);
    }
}

rsp_status rounds_deal(rounds *r, const model_config *config, const row *rows, int64_t count,
                       int64_t replicas, int64_t most_tokens) {
    r->dealt.count = r->count = 0, r->work = 0;
    if (count == 0) return RSP_OK;
    for (const row *whole = rows; whole < rows + count; whole++) {
        const int64_t pairs[REACHES] = {row_pairs(whole, 0), row_pairs(whole, config->window)};
        double work = decoder_flops(config, whole->tokens, whole->targets, pairs);
        RSP_TRY(RSP_PUSH(r->dealt, (dealt_row){whole, .work = work}));
        r->work += work;
    }
    load *loads;
    RSP_TRY(RSP_NEW(loads, replicas));
    qsort(r->dealt.items, (size_t)count, sizeof(dealt_row), heaviest_first);
    deal(r, loads, replicas, most_tokens);
    qsort(r->dealt.items, (size_t)count, sizeof(dealt_row), by_round);
    free(loads);
    return RSP_OK;
}

void rounds_free(rounds *r) {
    free(r->dealt.items);
    free(r->own_pieces.items);
}

static int64_t first_of_round(const rounds *r, int64_t round) {
    return RSP_FIRST_ABOVE(r->dealt.items, r->dealt.count, round, round - 1);
}

rsp_status rounds_join(rounds *r, int64_t round, int64_t replica, row *joined) {
    *joined = (row){0};
    r->own_pieces.count = 0;
    for (int64_t i = first_of_round(r, round); i < r->dealt.count && r->dealt.items[i].round == round; i++) {
        const row *whole = r->dealt.items[i].whole;
        if (r->dealt.items[i].replica != replica) continue;
        for (int64_t j = 0; j < whole->piece_count; j++) RSP_TRY(RSP_PUSH(r->own_pieces, whole->pieces[j]));
        joined->tokens += whole->tokens, joined->targets += whole->targets;
    }
    joined->pieces = r->own_pieces.items, joined->piece_count = r->own_pieces.count;
    return RSP_OK;
}

const row *rounds_first_row(const rounds *r, int64_t round, int64_t replica) {
    for (int64_t i = first_of_round(r, round); i < r->dealt.count && r->dealt.items[i].round == round; i++)
        if (r->dealt.items[i].replica == replica) return r->dealt.items[i].whole;
    return NULL;
}
