/* Writes files and folders under a temporary name, and then gives them their final one in one step. */
#include "os/atomic.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <unistd.h>

enum { MOST_OPEN_FILES = 2 };

static char paths[MOST_OPEN_FILES][PATH_MAX];
static atomic_int count;

void atomic_files_remove(void) {
    for (int i = 0; i < count; i++) unlink(paths[i]);
}

static void remove_and_end(int number) {
    atomic_files_remove();
    signal(number, SIG_DFL);
    raise(number);
}

/* A signal that is ignored, as under nohup, or that has a handler, does not end the process. */
static void remove_on_signals(const char *path) {
    static const int SIGNALS[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM};
    if (count == MOST_OPEN_FILES) return;
    snprintf(paths[count], PATH_MAX, "%s", path);
    count++;
    for (int64_t i = 0; i < RSP_COUNT(SIGNALS); i++) {
        struct sigaction old;
        if (sigaction(SIGNALS[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            signal(SIGNALS[i], remove_and_end);
    }
}

rsp_status atomic_file_open(const char *final, atomic_file *temporary) {
    *temporary = (atomic_file){.final = final};
    RSP_TRY(folder_make_parent(final));
    RSP_TRY(path_temporary(temporary->path, final));
    remove_on_signals(temporary->path);
    return file_create(temporary->path, &temporary->stream);
}

static rsp_status file_publish(const char *to, const char *from) {
    /* link() never replaces a file, but some file systems do not support it. */
    bool linked = link(from, to) == 0;
    rsp_status status = linked ? RSP_OK : path_check_unused(to);
    if (!linked && status == RSP_OK) return file_rename(to, from);
    path_remove(from);
    return status;
}

rsp_status atomic_file_close(atomic_file *temporary, rsp_status status) {
    RSP_TRY(file_finish(temporary->stream, temporary->path, status));
    return file_publish(temporary->final, temporary->path);
}

/* Some file systems cannot sync a folder. */
static rsp_status sync_path(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return FILE_FAIL("open", path);
    rsp_status status = fsync(descriptor) == 0 || errno == EINVAL ? RSP_OK : FILE_FAIL("write", path);
    close(descriptor);
    return status;
}

rsp_status path_remove_atomically(const char *path) {
    char aside[PATH_MAX];
    RSP_TRY(path_temporary(aside, path));
    if (rename(path, aside) != 0) return FILE_FAIL("remove", path);
    path_remove(aside);
    return RSP_OK;
}

rsp_status path_replace(const char *final, const char *temporary) {
    rsp_status status = sync_path(temporary);
    if (status != RSP_OK) return path_remove(temporary), status;
    RSP_TRY(file_rename(final, temporary));
    return sync_path(dirname(PATH("%s", final)));
}

static rsp_status remove_if_matching(void *pattern, const char *path, const char *name) {
    if (fnmatch(pattern, name, 0) == 0) path_remove(path);
    return RSP_OK;
}

rsp_status folder_remove_temporaries(const char *folder, const char *final) {
    char *pattern = PATH("%s.????????????????.incomplete", final);
    return path_is_folder(folder) ? folder_visit(folder, remove_if_matching, pattern) : RSP_OK;
}

rsp_status path_choose_unused(char path[PATH_MAX], const char *wanted) {
    RSP_TRY(path_format(path, "%s", wanted));
    for (int number = 1; path_exists(path); number++) RSP_TRY(path_format(path, "%s.%d", wanted, number));
    return RSP_OK;
}

rsp_status path_set_aside(const char *path, const char *wanted, char aside[PATH_MAX]) {
    RSP_TRY(path_choose_unused(aside, wanted));
    return rename(path, aside) == 0 ? RSP_OK : FILE_FAIL("rename", path);
}

rsp_status folder_lock(const char *folder, int *descriptor) {
    *descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*descriptor < 0) return FILE_FAIL("open", folder);
    if (flock(*descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "another run is writing to %s; wait for it to end, or choose another --out",
                    folder);
}
