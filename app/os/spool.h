/* Declares the spool: a growing array of bytes that may be larger than memory. Beyond a few megabytes it
 * moves to a temporary file without a name, which disappears with the process. */
#ifndef APP_OS_SPOOL_H
#define APP_OS_SPOOL_H

#include "os/bytes.h"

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
