/* Numbers distinct runs of bytes from 0, in the order in which they first come. Memory holds only their
 * hashes; the bytes, which confirm a match, are in a spool. */
#ifndef APP_IO_CATALOG_H
#define APP_IO_CATALOG_H

#include "io/spool.h"

/* Empty when zeroed. */
typedef struct catalog {
    int64_t count, capacity;
    struct catalog_slot *slots;
    spool entries;
} catalog;

rsp_status catalog_number(catalog *known, byte_span bytes, int64_t *number);
void catalog_free(catalog *known);

#endif
