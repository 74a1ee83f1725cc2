/* Looks files up in huggingface_hub's cache, and downloads them into it. */
#include "hub/cache.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/model_folder.h"
#include "formats/text.h"
#include "os/message.h"

/* Reading */

rsp_status snapshot_set_commit(snapshot *s, const char *commit) {
    snprintf(s->commit, sizeof s->commit, "%.*s", (int)strcspn(commit, "\n"), commit);
    return path_format(s->folder, "%s/snapshots/%s", s->root, s->commit);
}

rsp_status snapshot_of_branch(const char *cache, const char *model, snapshot *found) {
    const char *slash = strchr(model, '/');
    *found = (snapshot){0};
    RSP_TRY(
        slash ? path_format(found->root, "%s/models--%.*s--%s", cache, (int)(slash - model), model, slash + 1)
              : path_format(found->root, "%s/models--%s", cache, model));
    const char *path = PATH_IN(found->root, "refs/" HUB_BRANCH);
    byte_list text = {0};
    bool is_named =
        path_exists(path) && text_read_file(path, &text) == RSP_OK && path_is_plain_name(text.items);
    rsp_status status = is_named ? snapshot_set_commit(found, text.items) : RSP_OK;
    free(text.items);
    return status;
}

bool snapshot_has(const snapshot *s, const char *name) { return s->commit[0] && folder_has(s->folder, name); }

static rsp_status note_weights(void *found, const char *path, const char *name) {
    (void)path;
    *(bool *)found |= string_ends_with(name, ".safetensors") || string_ends_with(name, ".bin");
    return RSP_OK;
}

bool snapshot_has_weights(const snapshot *s) {
    bool found = false;
    return snapshot_has(s, "") && folder_visit(s->folder, note_weights, &found) == RSP_OK && found;
}

bool snapshot_knows(const snapshot *s, const char *name) {
    return snapshot_has(s, name) || path_exists(PATH("%s/.no_exist/%s/%s", s->root, s->commit, name));
}

rsp_status snapshot_check_listed(const snapshot *s, const char *name) {
    json *tree;
    size_t length = strlen(name);
    const char *path = PATH("%s/trees/%s.json", s->root, s->commit);
    if (!path_exists(path)) return RSP_OK;
    rsp_status status = json_read_file(path, &tree);
    if (status != RSP_OK) return only_lack_of_memory(status);
    JSON_EACH (json_get(tree, "files"), file) {
        bool is_meant = string_starts_with(file.key, name) && (!file.key[length] || file.key[length] == '/');
        if (status == RSP_OK && file.value && is_meant && !snapshot_has(s, file.key))
            status = RSP_FAIL(RSP_INVALID, "the cached copy lacks %.200s", file.key);
    }
    json_free(tree);
    return status;
}

/* Downloading */

enum { SHA256_DIGITS = 64 };

static bool has_sha256(const remote_file *file) {
    return file->size >= 0 && strlen(file->etag) == SHA256_DIGITS &&
           strspn(file->etag, "0123456789abcdef") == SHA256_DIGITS;
}

static bool matches_sha256(FILE *stream, const remote_file *file) {
    unsigned char bytes[1 << 16];
    char digits[SHA256_DIGITS + 1] = "";
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool works = hash && EVP_DigestInit(hash, EVP_sha256()) && fseeko(stream, 0, SEEK_SET) == 0;
    for (size_t count; works && (count = fread(bytes, 1, sizeof bytes, stream)) > 0;)
        works = EVP_DigestUpdate(hash, bytes, count);
    works = works && EVP_DigestFinal(hash, bytes, NULL);
    for (int64_t i = 0; works && i < SHA256_DIGITS; i += 2) snprintf(digits + i, 3, "%02x", bytes[i / 2]);
    EVP_MD_CTX_free(hash);
    return strcmp(digits, file->etag) == 0;
}

/* Opens and locks a partial download, positioned at its end. Returns NULL if another process has it. */
static FILE *claim(const char *partial) {
    struct stat opened, named;
    int descriptor = open(partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) return NULL;
    bool is_ours = flock(descriptor, LOCK_EX | LOCK_NB) == 0 && fstat(descriptor, &opened) == 0 &&
                   stat(partial, &named) == 0 && opened.st_ino == named.st_ino;
    FILE *stream = is_ours && lseek(descriptor, 0, SEEK_END) >= 0 ? fdopen(descriptor, "r+b") : NULL;
    if (!stream) close(descriptor);
    return stream;
}

static rsp_status complete(hub_client *client, const remote_file *file, FILE *stream, const char *partial) {
    int64_t known = ftello(stream);
    if (known > 0 && known < file->size) RSP_TRY(hub_download(client, file, stream));
    if (known == 0 || !matches_sha256(stream, file)) {
        if (fseeko(stream, 0, SEEK_SET) != 0 || ftruncate(fileno(stream), 0) != 0)
            return FILE_FAIL("write", partial);
        RSP_TRY(hub_download(client, file, stream));
    }
    return fflush(stream) == 0 && fsync(fileno(stream)) == 0 ? RSP_OK : FILE_FAIL("write", partial);
}

static rsp_status store_without_resuming(hub_client *client, const remote_file *file, const char *path) {
    char temporary[PATH_MAX];
    FILE *stream;
    RSP_TRY(path_temporary(temporary, path));
    RSP_TRY(file_create(temporary, &stream));
    RSP_TRY(file_finish(stream, temporary, hub_download(client, file, stream)));
    return file_rename(path, temporary);
}

/* A large file's etag is its SHA-256. A failed download of it is kept as ETAG.partial, and the next run
 * resumes it, since it can check the result. Any other file, or one that another process is fetching, is
 * written under a temporary name. */
static rsp_status blob_store(hub_client *client, const remote_file *file, const char *path) {
    struct stat about;
    if (stat(path, &about) == 0 && (file->size < 0 || about.st_size == file->size)) return RSP_OK;
    RSP_TRY(folder_make_parent(path));
    const char *partial = PATH("%s.partial", path);
    FILE *stream = has_sha256(file) ? claim(partial) : NULL;
    if (!stream) return store_without_resuming(client, file, path);
    rsp_status status = complete(client, file, stream, partial);
    if (status == RSP_OK) status = file_rename(path, partial);
    if (status != RSP_OK && ftello(stream) == 0) path_remove(partial);
    fclose(stream);
    return status;
}

/* Writing */

static rsp_status name_temporary(char temporary[PATH_MAX], const char *path) {
    RSP_TRY(folder_make_parent(path));
    return path_temporary(temporary, path);
}

static rsp_status store_text(const char *path, const char *text) {
    char temporary[PATH_MAX];
    RSP_TRY(name_temporary(temporary, path));
    RSP_TRY(file_write(temporary, span_of_string(text)));
    return file_rename(path, temporary);
}

rsp_status snapshot_move_branch(const snapshot *s) {
    return store_text(PATH_IN(s->root, "refs/" HUB_BRANCH), s->commit);
}

rsp_status snapshot_add(const snapshot *s, hub_client *client, const remote_file *file) {
    char temporary[PATH_MAX];
    const char *path = PATH_IN(s->folder, file->name);
    const char *target = PATH("%s../../blobs/%s", strchr(file->name, '/') ? "../" : "", file->etag);
    RSP_TRY(blob_store(client, file, PATH("%s/blobs/%s", s->root, file->etag)));
    RSP_TRY(name_temporary(temporary, path));
    return symlink(target, temporary) == 0 ? file_rename(path, temporary)
                                           : FILE_FAIL("create the link", path);
}

void snapshot_note_absence(const snapshot *s, const char *name) {
    store_text(PATH("%s/.no_exist/%s/%s", s->root, s->commit, name), "");
}
