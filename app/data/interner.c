/* Implements the interner as a hash table with linear probing that is at most three quarters full. */
#include "data/interner.h"

#include "base/integer.h"

enum { FIRST_CAPACITY = 64, COMPARED_BYTES = 1 << 14 };

/* An entry's bytes follow it in the spool. */
typedef struct entry {
    int64_t number, length;
} entry;

typedef struct interner_slot {
    uint64_t hash;
    int64_t place; /* of the bytes; 0 in an empty slot */
} slot;

static int64_t slot_index(uint64_t hash, int64_t capacity) {
    return (int64_t)(hash & (uint64_t)(capacity - 1));
}

static rsp_status grow(interner *known) {
    int64_t capacity = rsp_max(2 * known->capacity, FIRST_CAPACITY);
    slot *slots;
    RSP_TRY(RSP_NEW(slots, capacity));
    for (int64_t i = 0; i < known->capacity; i++) {
        if (!known->slots[i].place) continue;
        uint64_t probe = known->slots[i].hash;
        while (slots[slot_index(probe, capacity)].place) probe++;
        slots[slot_index(probe, capacity)] = known->slots[i];
    }
    free(known->slots);
    known->slots = slots, known->capacity = capacity;
    return RSP_OK;
}

/* Sets `*number` only if the entry at `place` has these bytes. */
static rsp_status compare(const interner *known, int64_t place, byte_span bytes, int64_t *number) {
    entry held;
    RSP_TRY(spool_read(&known->entries, place - (int64_t)sizeof held, &held, sizeof held));
    if (held.length != bytes.length) return RSP_OK;
    for (int64_t at = 0; at < bytes.length; at += COMPARED_BYTES) {
        char part[COMPARED_BYTES];
        int64_t length = rsp_min(COMPARED_BYTES, bytes.length - at);
        RSP_TRY(spool_read(&known->entries, place + at, part, length));
        if (memcmp(part, bytes.bytes + at, (size_t)length) != 0) return RSP_OK;
    }
    *number = held.number;
    return RSP_OK;
}

static rsp_status add(interner *known, slot *empty, uint64_t hash, byte_span bytes, int64_t *number) {
    RSP_TRY(spool_append(&known->entries, &(entry){known->count, bytes.length}, sizeof(entry)));
    RSP_TRY(spool_append(&known->entries, bytes.bytes, bytes.length));
    *empty = (slot){hash, known->entries.length - bytes.length};
    *number = known->count++;
    return RSP_OK;
}

rsp_status interner_number(interner *known, byte_span bytes, int64_t *number) {
    if (4 * known->count >= 3 * known->capacity) RSP_TRY(grow(known));
    uint64_t hash = rsp_hash_bytes(0, bytes.bytes, bytes.length);
    *number = -1;
    for (uint64_t probe = hash; *number < 0; probe++) {
        slot *found = &known->slots[slot_index(probe, known->capacity)];
        if (!found->place) return add(known, found, hash, bytes, number);
        if (found->hash == hash) RSP_TRY(compare(known, found->place, bytes, number));
    }
    return RSP_OK;
}

void interner_free(interner *known) {
    free(known->slots);
    spool_free(&known->entries);
    *known = (interner){0};
}
