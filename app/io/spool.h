/* Bytes that may outgrow memory. The first few megabytes are held there; then all move to a temporary file
 * that has no name, so that it goes with the process. */
#ifndef APP_IO_SPOOL_H
#define APP_IO_SPOOL_H

#include "io/bytes.h"

/* Empty when zeroed. Threads may read at once while none writes. */
typedef struct spool {
    int64_t length;
    byte_list tail; /* the last bytes, which are not in the file */
    bool has_file;
    int descriptor;
} spool;

rsp_status spool_append(spool *s, const void *bytes, int64_t length);

/* Both within the spool's length. */
rsp_status spool_read(const spool *s, int64_t at, void *bytes, int64_t length);
rsp_status spool_overwrite(spool *s, int64_t at, const void *bytes, int64_t length);

void spool_free(spool *s);

#endif
