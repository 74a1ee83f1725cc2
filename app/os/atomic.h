/* Declares changes to files and folders that a kill or a power cut leaves either done or undone. What is
 * unfinished has a temporary name from path_temporary. */
#ifndef APP_OS_ATOMIC_H
#define APP_OS_ATOMIC_H

#include "os/file.h"

/* A new file. A signal that ends the process removes it while it is unfinished. A process has at most two. */
typedef struct atomic_file {
    const char *final;
    char path[PATH_MAX];
    FILE *stream;
} atomic_file;

/* Also makes the missing parent folders. If it succeeds, call atomic_file_close with the status of the
 * writing. */
rsp_status atomic_file_open(const char *final, atomic_file *temporary);
rsp_status atomic_file_close(atomic_file *temporary, rsp_status status);

/* For an exit that is not orderly. It may be called in a signal handler. */
void atomic_files_remove(void);

/* Gives a finished file or folder its final name. A file replaces an existing one, but a folder does not. A
 * failure removes the temporary. */
rsp_status path_replace(const char *final, const char *temporary);

/* Removes a folder so that no part of it is ever left under its name. */
rsp_status path_remove_atomically(const char *path);

/* Removes what a killed process left unfinished in a folder, of the names that fit the pattern `final`. */
rsp_status folder_remove_temporaries(const char *folder, const char *final);

/* `wanted`, or if that is taken the first free one of `wanted`.1, `wanted`.2 and so on. */
rsp_status path_choose_unused(char path[PATH_MAX], const char *wanted);
rsp_status path_set_aside(const char *path, const char *wanted, char aside[PATH_MAX]); /* renames it so */

/* Keeps other processes from locking the folder until `*descriptor` is closed, where the file system can. */
rsp_status folder_lock(const char *folder, int *descriptor);

#endif
