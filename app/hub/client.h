/* Declares the three requests to the hub: what a file is, its bytes, and what a folder holds. A request that
 * fails because the hub is busy or the network is down is sent again after a wait. */
#ifndef APP_HUB_CLIENT_H
#define APP_HUB_CLIENT_H

#include "formats/json.h"
#include "os/file.h"

typedef struct hub_settings {
    char cache[PATH_MAX];
    char endpoint[PATH_MAX]; /* ends with a slash */
    char token[PATH_MAX];    /* empty if there is none; never to be printed */
    bool offline, quiet;
    long reply_seconds, download_seconds; /* how long a silent server is waited for */
    const char *ca_file, *ca_folder;
} hub_settings;

rsp_status hub_settings_read(hub_settings *settings);

enum { HUB_NAME_BYTES = 128 };

typedef struct hub_client hub_client;

typedef struct remote_file {
    const char *model, *revision, *name;
    /* What hub_describe learns. The names are safe in a path; a file that exists has both. */
    bool exists;
    char commit[HUB_NAME_BYTES], etag[HUB_NAME_BYTES];
    int64_t size; /* -1 if the hub does not say */
} remote_file;

/* The client keeps the pointer. Free it, also after a failure. */
rsp_status hub_client_create(const hub_settings *settings, hub_client **client);
void hub_client_free(hub_client *client);

rsp_status hub_describe(hub_client *client, remote_file *file, bool retries);

/* `*root` has the folder's entries, if any, under HUB_ENTRIES. It is NULL if this is a mirror that lists
 * nothing. */
#define HUB_ENTRIES "entries"
rsp_status hub_list(hub_client *client, const remote_file *folder, json **root);

/* Writes the rest of a described file from the stream's position. A transfer that is cut resumes. */
rsp_status hub_download(hub_client *client, const remote_file *file, FILE *stream);

#endif
