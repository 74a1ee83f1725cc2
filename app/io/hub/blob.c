/* A large file's etag is its SHA-256. What has arrived of it outlasts a failure as ETAG.partial, and the next
 * run goes on from there, since it can tell whether the result is right. Any other file, or one that another
 * process is fetching, is written under a private name. */
#include "io/hub/blob.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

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

/* Opens it at its end, for this process alone until it is closed. Else NULL. */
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

static rsp_status store_privately(hub_client *client, const remote_file *file, const char *path) {
    char draft[PATH_MAX];
    FILE *stream;
    RSP_TRY(path_private(draft, path));
    RSP_TRY(file_create(draft, &stream));
    RSP_TRY(file_finish(stream, draft, hub_download(client, file, stream)));
    return file_rename(path, draft);
}

rsp_status blob_store(hub_client *client, const remote_file *file, const char *path) {
    char partial[PATH_MAX];
    struct stat about;
    if (stat(path, &about) == 0 && (file->size < 0 || about.st_size == file->size)) return RSP_OK;
    RSP_TRY(folder_make_parent(path));
    RSP_TRY(path_format(partial, "%s.partial", path));
    FILE *stream = has_sha256(file) ? claim(partial) : NULL;
    if (!stream) return store_privately(client, file, path);
    rsp_status status = complete(client, file, stream, partial);
    if (status == RSP_OK) status = file_rename(path, partial);
    if (status != RSP_OK && ftello(stream) == 0) path_remove(partial);
    fclose(stream);
    return status;
}
