/* The environment variables of huggingface_hub, so that one setup serves it and us. */
#ifndef APP_IO_HUB_SETTINGS_H
#define APP_IO_HUB_SETTINGS_H

#include "io/file.h"

typedef struct hub_settings {
    char cache[PATH_MAX];
    char endpoint[PATH_MAX]; /* ends with a slash */
    char token[PATH_MAX];    /* empty if there is none; never to be printed */
    bool offline, quiet;
    long reply_seconds, download_seconds; /* how long a silent server is waited for */
    const char *authorities_file, *authorities_folder;
} hub_settings;

rsp_status hub_settings_read(hub_settings *settings);

#endif
