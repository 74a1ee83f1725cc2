#include "io/durable.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <sys/file.h>
#include <unistd.h>
#include <zlib.h>

/* Some file systems cannot sync a folder. */
static rsp_status sync_path(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return FILE_FAIL("open", path);
    rsp_status status = fsync(descriptor) == 0 || errno == EINVAL ? RSP_OK : FILE_FAIL("write", path);
    close(descriptor);
    return status;
}

rsp_status path_withdraw(const char *path) {
    char aside[PATH_MAX];
    RSP_TRY(path_private(aside, path));
    if (rename(path, aside) != 0) return FILE_FAIL("remove", path);
    path_remove(aside);
    return RSP_OK;
}

rsp_status path_replace(const char *final, const char *draft) {
    char parent[PATH_MAX];
    rsp_status status = sync_path(draft);
    if (status != RSP_OK) return path_remove(draft), status;
    RSP_TRY(file_rename(final, draft));
    RSP_TRY(path_format(parent, "%s", final));
    return sync_path(dirname(parent));
}

static rsp_status remove_if_draft(void *pattern, const char *folder, const char *name) {
    char path[PATH_MAX];
    RSP_TRY(path_join(path, folder, name));
    if (fnmatch(pattern, name, 0) == 0) path_remove(path);
    return RSP_OK;
}

rsp_status folder_remove_drafts(const char *folder, const char *final) {
    char pattern[PATH_MAX];
    RSP_TRY(path_format(pattern, "%s.????????????????.incomplete", final));
    return path_is_folder(folder) ? folder_visit(folder, remove_if_draft, pattern) : RSP_OK;
}

rsp_status path_choose_unused(char path[PATH_MAX], const char *wanted) {
    RSP_TRY(path_format(path, "%s", wanted));
    for (int number = 1; path_exists(path); number++) RSP_TRY(path_format(path, "%s.%d", wanted, number));
    return RSP_OK;
}

rsp_status folder_lock(const char *folder, int *descriptor) {
    *descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*descriptor < 0) return FILE_FAIL("open", folder);
    if (flock(*descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "another run is writing to %s; wait for it to end, or choose another --out",
                    folder);
}

rsp_status file_checksum(const char *path, uint32_t *sum) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return FILE_FAIL("open", path);
    unsigned char bytes[1 << 16];
    *sum = 0;
    for (size_t count; (count = fread(bytes, 1, sizeof bytes, stream)) > 0;)
        *sum = (uint32_t)crc32(*sum, bytes, (unsigned)count);
    rsp_status status = ferror(stream) ? FILE_FAIL("read", path) : RSP_OK;
    fclose(stream);
    return status;
}
