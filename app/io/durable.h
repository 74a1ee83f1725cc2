/* Changes to a folder that a kill or a power cut leaves either undone or done. What is unfinished has a name
 * from path_private. */
#ifndef APP_IO_DURABLE_H
#define APP_IO_DURABLE_H

#include "io/file.h"

/* Gives a finished file or folder its final name. A file replaces another, a folder none. A failure removes
 * the draft. */
rsp_status path_replace(const char *final, const char *draft);

/* Removes a folder, of which no part is left under its name. */
rsp_status path_withdraw(const char *path);

/* Removes what a killed process left unfinished in a folder, of the names that fit the pattern `final`. */
rsp_status folder_remove_drafts(const char *folder, const char *final);

/* `wanted`, or if that is taken the first free one of `wanted`.1, `wanted`.2 and so on. */
rsp_status path_choose_unused(char path[PATH_MAX], const char *wanted);

/* Keeps other processes from locking the folder until `*descriptor` is closed, where the file system can. */
rsp_status folder_lock(const char *folder, int *descriptor);

/* zlib's CRC-32. */
rsp_status file_checksum(const char *path, uint32_t *sum);

#endif
