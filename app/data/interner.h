/* Declares the interner, which numbers distinct byte strings from 0 in the order in which they first come.
 * Memory holds only their hashes. The bytes, which confirm a match, are in a spool. */
#ifndef APP_DATA_INTERNER_H
#define APP_DATA_INTERNER_H

#include "os/spool.h"

/* Empty when zeroed. */
typedef struct interner {
    int64_t count, capacity;
    struct interner_slot *slots;
    spool entries;
} interner;

rsp_status interner_number(interner *known, byte_span bytes, int64_t *number);
void interner_free(interner *known);

#endif
