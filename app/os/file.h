/* Declares operations on paths, whole files and folders. Only file_rename overwrites anything. */
#ifndef APP_OS_FILE_H
#define APP_OS_FILE_H

#include <limits.h>
#include <stdio.h>

#include "os/bytes.h"

/* These make a path that lasts until the end of the enclosing block. One that is too long is cut to a length
 * that the system still refuses, so the call that uses it reports the error. */
#define PATH(...) FORMAT(PATH_MAX + 1, __VA_ARGS__)
#define PATH_IN(folder, name) path_join((char[PATH_MAX + 1]){0}, folder, name)
char *path_join(char *path, const char *folder, const char *name);

/* Fills a path that has to last longer. */
rsp_status path_format(char path[PATH_MAX], const char *format, ...) __attribute__((format(printf, 2, 3)));

/* A name beside `final` that no other process will choose, to write under before renaming. */
rsp_status path_temporary(char path[PATH_MAX], const char *final);

/* Whether a name from an untrusted source stays inside the folder that it is joined to. */
bool path_is_plain_name(const char *name);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool folder_has(const char *folder, const char *name);

/* Fails if anything is at `path`, so that a command can refuse before its work and not after it. */
rsp_status path_check_unused(const char *path);

/* Also fails if it could not be made. `resolved` gets the path in a form that can be compared. */
rsp_status path_check_new(const char *path, char resolved[PATH_MAX]);

/* `return FILE_FAIL("open", path);` reports errno. A wrong path is bad input, and any other error is the
 * system's. */
#define FILE_FAIL(action, path) (file_set_error(action, path) ? RSP_INVALID : RSP_SYSTEM)
bool file_set_error(const char *action, const char *path);

/* Appends from the stream until it ends or the list holds `limit` bytes. */
rsp_status file_read_until(FILE *stream, const char *path, int64_t limit, byte_list *bytes);
rsp_status file_read(const char *path, int64_t limit, byte_list *bytes);

/* Returns how many bytes it read: fewer only where the file ends, or -1 with errno set. */
int64_t file_read_at(int descriptor, int64_t at, void *bytes, int64_t length);

/* Every file_create is followed by a file_finish, which takes the status of the writing between them and
 * finds the stream's own errors. The file is then on the disk, or removed. */
rsp_status file_create(const char *path, FILE **stream);
rsp_status file_finish(FILE *stream, const char *path, rsp_status status);

rsp_status file_write(const char *path, byte_span bytes);
rsp_status file_copy(const char *to, const char *from);

/* Moves a file or a folder in one step, or removes it if that fails. */
rsp_status file_rename(const char *to, const char *from);

/* Makes the missing parents too. A folder that exists is no error. */
rsp_status folder_make(const char *path);
rsp_status folder_make_parent(const char *path);

/* Visits a folder's entries in the order of their names, skipping those that start with a dot. */
typedef rsp_status entry_visitor(void *context, const char *path, const char *name);
rsp_status folder_visit(const char *folder, entry_visitor *visit, void *context);

/* Removes a file, or a folder with all that it holds, as far as it can. */
void path_remove(const char *path);

#endif
