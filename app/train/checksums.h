/* A checkpoint's checksums.json, which tells damage, and the files that the run wrote from those of a user.
 */
#ifndef APP_TRAIN_CHECKSUMS_H
#define APP_TRAIN_CHECKSUMS_H

#include "io/json.h"

#define CHECKSUMS_FILE "checksums.json"

/* Of all that the folder holds. */
rsp_status checksums_write(const char *folder);

/* These take the content of that file. Damage is RSP_INVALID. */
rsp_status checksums_check(const char *folder, json *sums, const char *name);

/* Whether no file has been added or edited. */
bool checksums_cover(const char *folder, json *sums);

/* Removes the files that are as they were written, and the checksums. */
void checksums_remove_covered(const char *folder, json *sums);

#endif
