/* A new file that appears whole or not at all. It is written under a private name, which a signal that ends
 * the process removes. A process has at most two. */
#ifndef APP_IO_DRAFT_H
#define APP_IO_DRAFT_H

#include "io/file.h"

typedef struct draft_file {
    const char *final;
    char path[PATH_MAX];
    FILE *stream;
} draft_file;

/* Makes the missing parents too. Each that succeeds is followed by draft_finish, which takes the status of
 * the writing between them. */
rsp_status draft_start(const char *final, draft_file *draft);
rsp_status draft_finish(draft_file *draft, rsp_status status);

/* For an exit that is not orderly. It may be called in a signal handler. */
void drafts_remove(void);

#endif
