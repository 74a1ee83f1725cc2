/* A file's bytes, from the hub into the cache. */
#ifndef APP_IO_HUB_BLOB_H
#define APP_IO_HUB_BLOB_H

#include "io/hub/client.h"

/* `path` appears whole or not at all. One that is there already is kept. */
rsp_status blob_store(hub_client *client, const remote_file *file, const char *path);

#endif
