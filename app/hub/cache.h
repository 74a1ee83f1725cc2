/* Declares the use of huggingface_hub's cache, where a model has these files:
 *
 *     models--ORG--NAME/blobs/ETAG               a file's bytes
 *                       snapshots/COMMIT/FILE    a link to them; this is the folder that callers get
 *                       .no_exist/COMMIT/FILE    a note that the commit has no such file
 *                       trees/COMMIT.json        all the commit's files, if huggingface_hub has listed them
 *                       refs/main                the commit that is used offline
 *
 * Everything is written under another name and then renamed. That lets any number of processes download at
 * once without waiting for locks, which do nothing on some cluster file systems. */
#ifndef APP_HUB_CACHE_H
#define APP_HUB_CACHE_H

#include "hub/client.h"

#define HUB_BRANCH "main"

typedef struct snapshot {
    char root[PATH_MAX], commit[HUB_NAME_BYTES];
    char folder[PATH_MAX]; /* empty without a commit */
} snapshot;

/* Finds the snapshot that the branch names, if any. */
rsp_status snapshot_of_branch(const char *cache, const char *model, snapshot *found);
rsp_status snapshot_set_commit(snapshot *s, const char *commit);
rsp_status snapshot_move_branch(const snapshot *s);

bool snapshot_has(const snapshot *s, const char *name);
bool snapshot_has_weights(const snapshot *s); /* some, in any format */

/* Whether the file is here, or is known not to exist. */
bool snapshot_knows(const snapshot *s, const char *name);

/* Fails if the commit is known to have this file, or one in this folder, that is not here. */
rsp_status snapshot_check_listed(const snapshot *s, const char *name);

rsp_status snapshot_add(const snapshot *s, hub_client *client, const remote_file *file);

/* The note only saves a request, so it is no error if the cache is read-only. */
void snapshot_note_absence(const snapshot *s, const char *name);

#endif
