/* Works on paths, whole files and folders, and turns errno into a message. */
#include "os/file.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdarg.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/integer.h"

enum { READ_BYTES = 1 << 16, OPEN_FOLDERS = 16 };

rsp_status path_format(char path[PATH_MAX], const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= PATH_MAX)
        return RSP_FAIL(RSP_INVALID, "%.200s... is longer than %d bytes", path, PATH_MAX - 1);
    return RSP_OK;
}

static int length_without_slashes(const char *path) {
    int length = (int)strnlen(path, PATH_MAX);
    while (length > 0 && path[length - 1] == '/') length--;
    return length;
}

char *path_join(char *path, const char *folder, const char *name) {
    return format_into(path, PATH_MAX + 1, "%.*s/%s", length_without_slashes(folder), folder, name);
}

bool folder_has(const char *folder, const char *name) { return path_exists(PATH_IN(folder, name)); }

rsp_status path_temporary(char path[PATH_MAX], const char *final) {
    uint64_t random; /* process ids repeat among the machines that share a file system */
    if (getentropy(&random, sizeof random) != 0) return FILE_FAIL("choose a name beside", final);
    return path_format(path, "%.*s.%016" PRIx64 ".incomplete", length_without_slashes(final), final, random);
}

bool path_is_plain_name(const char *name) {
    return name[0] && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool path_exists(const char *path) { return access(path, F_OK) == 0; }

bool path_is_folder(const char *path) {
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

rsp_status path_check_unused(const char *path) {
    struct stat about;
    if (lstat(path, &about) != 0) return RSP_OK;
    return RSP_FAIL(RSP_INVALID, "%s exists and will not be overwritten; remove it or choose another name",
                    path);
}

/* Resolves the parents that exist, and appends the rest. */
static rsp_status resolve_new(const char *path, char resolved[PATH_MAX]) {
    if (realpath(path, resolved)) {
        if (!path_is_folder(resolved)) return RSP_FAIL(RSP_INVALID, "%s is a file, not a folder", path);
        return access(resolved, W_OK | X_OK) == 0 ? RSP_OK : FILE_FAIL("write to", path);
    }
    char above[PATH_MAX];
    const char *parent = dirname(PATH("%s", path)), *name = basename(PATH("%s", path));
    if (strcmp(parent, path) == 0) return FILE_FAIL("find", path);
    RSP_TRY(resolve_new(parent, above));
    return path_format(resolved, "%s", strcmp(name, ".") == 0 ? above : PATH_IN(above, name));
}

rsp_status path_check_new(const char *path, char resolved[PATH_MAX]) {
    enum { MOST_PARENTS = 128 }; /* each takes three paths of stack */
    int parents = 0;
    for (const char *at = path; *at; at++) parents += *at == '/';
    if (parents > MOST_PARENTS) return RSP_FAIL(RSP_INVALID, "%.200s lies too many folders deep", path);
    RSP_TRY(path_format(resolved, "%s", path));
    RSP_TRY(path_check_unused(path));
    return resolve_new(path, resolved);
}

bool file_set_error(const char *action, const char *path) {
    static const int WRONG_PATH[] = {ENOENT, ENOTDIR, EISDIR, EEXIST, ENOTEMPTY, ENAMETOOLONG, ELOOP};
    int error = errno;
    rsp_set_error("cannot %s %.800s: %s", action, path, strerror(error));
    for (int64_t i = 0; i < RSP_COUNT(WRONG_PATH); i++)
        if (error == WRONG_PATH[i]) return true;
    return false;
}

rsp_status file_read_until(FILE *stream, const char *path, int64_t limit, byte_list *bytes) {
    do {
        int64_t wanted = rsp_min(READ_BYTES, limit - bytes->count);
        RSP_TRY(RSP_RESERVE(*bytes, wanted + 1));
        bytes->count += (int64_t)fread(bytes->items + bytes->count, 1, (size_t)wanted, stream);
        bytes->items[bytes->count] = '\0';
        if (ferror(stream)) return FILE_FAIL("read", path);
    } while (bytes->count < limit && !feof(stream));
    return RSP_OK;
}

int64_t file_read_at(int descriptor, int64_t at, void *bytes, int64_t length) {
    int64_t done = 0;
    while (done < length) {
        int64_t got = pread(descriptor, (char *)bytes + done, (size_t)(length - done), at + done);
        if (got == 0) break;
        if (got < 0 && errno != EINTR) return -1;
        done += rsp_max(got, 0);
    }
    return done;
}

rsp_status file_create(const char *path, FILE **stream) {
    *stream = fopen(path, "wbx");
    return *stream ? RSP_OK : FILE_FAIL("create", path);
}

rsp_status file_finish(FILE *stream, const char *path, rsp_status status) {
    if (status == RSP_OK && (fflush(stream) != 0 || ferror(stream) || fsync(fileno(stream)) != 0))
        status = FILE_FAIL("write", path);
    if (fclose(stream) != 0 && status == RSP_OK) status = FILE_FAIL("write", path);
    if (status != RSP_OK) path_remove(path);
    return status;
}

rsp_status file_write(const char *path, byte_span bytes) {
    FILE *stream;
    RSP_TRY(file_create(path, &stream));
    fwrite(bytes.bytes, 1, (size_t)bytes.length, stream);
    return file_finish(stream, path, RSP_OK);
}

rsp_status file_read(const char *path, int64_t limit, byte_list *bytes) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return FILE_FAIL("open", path);
    rsp_status status = file_read_until(stream, path, limit, bytes);
    fclose(stream);
    return status;
}

rsp_status file_copy(const char *to, const char *from) {
    byte_list bytes = {0};
    rsp_status status = file_read(from, INT64_MAX, &bytes);
    if (status == RSP_OK) status = file_write(to, span_of(&bytes));
    free(bytes.items);
    return status;
}

rsp_status file_rename(const char *to, const char *from) {
    if (rename(from, to) == 0) return RSP_OK;
    rsp_status status = FILE_FAIL("create", to);
    path_remove(from);
    return status;
}

rsp_status folder_make(const char *path) {
    if (path_is_folder(path)) return RSP_OK;
    RSP_TRY(folder_make_parent(path));
    if (mkdir(path, 0777) == 0) return RSP_OK;
    /* Another process may have made the folder first. */
    return errno == EEXIST && path_is_folder(path) ? RSP_OK : FILE_FAIL("create the folder", path);
}

rsp_status folder_make_parent(const char *path) {
    int length = length_without_slashes(path);
    while (length > 0 && path[length - 1] != '/') length--;
    return length > 0 ? folder_make(PATH("%.*s", length, path)) : RSP_OK;
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

/* Sorts by bytes and not by locale, so that every machine reads in the same order. */
static int compare_entries(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

rsp_status folder_visit(const char *folder, entry_visitor *visit, void *context) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_visible, compare_entries);
    if (count < 0) return FILE_FAIL("list", folder);
    rsp_status status = RSP_OK;
    for (int i = 0; i < count; i++) {
        if (status == RSP_OK)
            status = visit(context, PATH_IN(folder, entries[i]->d_name), entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)kind, (void)place;
    remove(path);
    return 0;
}

void path_remove(const char *path) { nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS); }
