/* Encodes one word with byte-pair encoding. The word starts as a linked list with a token for each character.
 * Neighbours are then merged, the earliest rule first and the leftmost pair first, which a heap finds in
 * logarithmic time. */
#include "base/integer.h"
#include "formats/text.h"
#include "tokenizer/step.h"

enum { NONE = -1, LONGEST_WORD = 1 << 24 };

typedef struct rule {
    int32_t left, right, merged;
    int32_t rank; /* from 1; 0 in an empty slot */
} rule;

typedef struct symbol {
    int32_t id; /* NONE once merged into the one before */
    int64_t previous, next;
} symbol;

/* A merge that was possible when it was noted. */
typedef struct candidate {
    int32_t rank, merged;
    int64_t left;
} candidate;

typedef struct bpe_step {
    step base;
    json *vocabulary;
    int32_t character_ids[ALPHABET_END], unknown_id;
    bool fuse_unknown, ignore_merges;
    rule *rules; /* a hash table, at most half full */
    uint64_t slot_mask;

    byte_list key;
    RSP_LIST(symbol) symbols;
    RSP_LIST(candidate) heap;
} bpe_step;

/* The slot that holds this pair's rule, or else the one that would. */
static rule *find_rule(const bpe_step *self, int32_t left, int32_t right) {
    for (uint64_t slot = rsp_hash((uint64_t)left << 32, (uint32_t)right);; slot++) {
        rule *found = &self->rules[slot & self->slot_mask];
        if (!found->rank || (found->left == left && found->right == right)) return found;
    }
}

/* The id of two spans put together, or NONE. */
static rsp_status find_id(bpe_step *self, byte_span first, byte_span second, int32_t *id) {
    self->key.count = 0;
    RSP_TRY(bytes_append(&self->key, first.bytes, first.length));
    RSP_TRY(bytes_append(&self->key, second.bytes, second.length));
    json *value = json_get(self->vocabulary, self->key.items);
    *id = NONE;
    return value ? setting_as_id(value, id) : RSP_OK;
}

static const byte_span NOTHING = SPAN_LITERAL("");

/* Encoding */

static bool precedes(candidate a, candidate b) {
    return a.rank != b.rank ? a.rank < b.rank : a.left < b.left;
}

static const rule *rule_after(const bpe_step *self, int64_t left) {
    const symbol *symbols = self->symbols.items;
    if (left == NONE || symbols[left].next == self->symbols.count) return NULL;
    const rule *found = find_rule(self, symbols[left].id, symbols[symbols[left].next].id);
    return found->rank ? found : NULL;
}

static rsp_status note_candidate(bpe_step *self, int64_t left) {
    const rule *found = rule_after(self, left);
    if (!found) return RSP_OK;
    candidate noted = {found->rank, found->merged, left};
    RSP_TRY(RSP_PUSH(self->heap, noted));
    candidate *heap = self->heap.items;
    int64_t at = self->heap.count - 1;
    for (; at > 0 && precedes(noted, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = noted;
    return RSP_OK;
}

static candidate take_candidate(bpe_step *self) {
    candidate *heap = self->heap.items, first = heap[0], last = heap[--self->heap.count];
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < self->heap.count; at = child) {
        if (child + 1 < self->heap.count && precedes(heap[child + 1], heap[child])) child++;
        if (!precedes(heap[child], last)) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

/* As in the reference, a byte that the vocabulary lacks is dropped when there is no token for the unknown. */
static rsp_status spell(bpe_step *self, byte_span word) {
    self->symbols.count = 0;
    bool after_unknown = false;
    for (int64_t at = 0; at < word.length;) {
        int32_t character;
        at += text_decode(word, at, &character);
        bool unknown = self->character_ids[character] == NONE;
        int32_t id = unknown ? self->unknown_id : self->character_ids[character];
        int64_t place = self->symbols.count;
        if (place == LONGEST_WORD)
            return RSP_FAIL(RSP_UNSUPPORTED, "a single word is over the limit of %d MiB; is this text?",
                            LONGEST_WORD >> 20);
        if (id != NONE && !(unknown && after_unknown && self->fuse_unknown))
            RSP_TRY(RSP_PUSH(self->symbols, (symbol){id, place - 1, place + 1}));
        after_unknown = unknown;
    }
    return RSP_OK;
}

static rsp_status merge(bpe_step *self) {
    symbol *symbols = self->symbols.items;
    self->heap.count = 0;
    for (int64_t i = 0; i < self->symbols.count; i++) RSP_TRY(note_candidate(self, i));
    while (self->heap.count > 0) {
        candidate best = take_candidate(self);
        const rule *current = rule_after(self, best.left);
        if (!current || current->merged != best.merged) continue; /* one of the pair has been merged since */
        symbol *left = &symbols[best.left], *right = &symbols[left->next];
        left->id = best.merged;
        left->next = right->next;
        right->id = NONE;
        if (left->next < self->symbols.count) symbols[left->next].previous = best.left;
        RSP_TRY(note_candidate(self, left->previous));
        RSP_TRY(note_candidate(self, best.left));
    }
    return RSP_OK;
}

static rsp_status run(step *base, byte_span word, int32_list *ids) {
    bpe_step *self = (bpe_step *)base;
    int32_t whole = NONE;
    if (self->ignore_merges) RSP_TRY(find_id(self, word, NOTHING, &whole));
    if (whole != NONE) return RSP_PUSH(*ids, whole);
    RSP_TRY(spell(self, word));
    RSP_TRY(merge(self));
    for (int64_t i = 0; i < self->symbols.count; i = self->symbols.items[i].next)
        RSP_TRY(RSP_PUSH(*ids, self->symbols.items[i].id));
    return RSP_OK;
}

static void release(step *base) {
    bpe_step *self = (bpe_step *)base;
    json_free(self->vocabulary);
    free(self->rules);
    free(self->key.items);
    free(self->symbols.items);
    free(self->heap.items);
}

/* Loading */

/* A merge is written as ["left", "right"] or as "left right". */
static bool split_merge(json *value, byte_span *left, byte_span *right) {
    byte_span text = json_as_text(value);
    const char *space = text.bytes ? strchr(text.bytes, ' ') : NULL;
    *left = space ? span_cut(text, 0, space - text.bytes) : json_as_text(json_at(value, 0));
    *right = space ? span_cut(text, left->length + 1, text.length) : json_as_text(json_at(value, 1));
    return left->bytes && right->bytes && json_length(value) <= 2;
}

static rsp_status add_rule(bpe_step *self, json *value, int32_t rank) {
    byte_span left, right;
    rule made = {.rank = rank};
    if (!split_merge(value, &left, &right))
        return RSP_FAIL(RSP_INVALID, "the merge %.80s is not a pair of tokens", json_show(value));
    RSP_TRY(find_id(self, left, NOTHING, &made.left));
    RSP_TRY(find_id(self, right, NOTHING, &made.right));
    RSP_TRY(find_id(self, left, right, &made.merged));
    if (made.left == NONE || made.right == NONE || made.merged == NONE)
        return RSP_FAIL(RSP_INVALID, "the merge %.80s needs a token that the vocabulary lacks",
                        json_show(value));
    *find_rule(self, made.left, made.right) = made;
    return RSP_OK;
}

static rsp_status read_rules(bpe_step *self, json *merges) {
    int64_t count = json_length(merges), slots = 1;
    if (count < 0) return RSP_FAIL(RSP_INVALID, "the model has no list of merges");
    while (slots <= 2 * count) slots *= 2;
    self->slot_mask = (uint64_t)slots - 1;
    RSP_TRY(RSP_NEW(self->rules, slots));
    for (int32_t i = 0; i < count; i++) RSP_TRY(add_rule(self, json_at(merges, i), i + 1));
    return RSP_OK;
}

static rsp_status read_characters(bpe_step *self, json *unknown) {
    for (int32_t character = 0; character < ALPHABET_END; character++) {
        char bytes[TEXT_LONGEST_CHARACTER];
        byte_span spelled = {bytes, text_encode(character, bytes)};
        RSP_TRY(find_id(self, spelled, NOTHING, &self->character_ids[character]));
    }
    self->unknown_id = NONE;
    if (json_as_text(unknown).bytes)
        RSP_TRY(find_id(self, json_as_text(unknown), NOTHING, &self->unknown_id));
    return RSP_OK;
}

rsp_status add_bpe(step **chain, json *settings) {
    step *base;
    RSP_TRY(step_add(chain, sizeof(bpe_step), (step){run, release, NULL}, &base));
    bpe_step *self = (bpe_step *)base;
    self->vocabulary = json_retain(json_get(settings, "vocab"));
    self->fuse_unknown = json_is_on(settings, "fuse_unk");
    self->ignore_merges = json_is_on(settings, "ignore_merges");
    RSP_TRY(read_characters(self, json_get(settings, "unk_token")));
    return read_rules(self, json_get(settings, "merges"));
}
