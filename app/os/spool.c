/* Keeps a spool in memory and in a temporary file. The file is never mapped, so it takes no address space. */
#include "os/spool.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/integer.h"
#include "os/file.h"

enum { MOST_HELD_BYTES = 2 << 20 };

/* /tmp comes last because it is often memory itself. */
static const char *temporary_folder(void) {
    const char *chosen = getenv("TMPDIR");
    if (chosen && chosen[0]) return chosen;
    return access("/var/tmp", W_OK | X_OK) == 0 ? "/var/tmp" : "/tmp";
}

static rsp_status fail(const char *action) {
    const char *cause = strerror(errno);
    return RSP_FAIL(RSP_SYSTEM,
                    "cannot %s a temporary file in %s: %s; set TMPDIR to a folder with free space", action,
                    temporary_folder(), cause);
}

static rsp_status create_file(spool *s) {
    char *path = PATH_IN(temporary_folder(), "ringspan-XXXXXX");
    s->descriptor = mkostemp(path, O_CLOEXEC);
    if (s->descriptor < 0) return fail("create");
    s->has_file = true;
    unlink(path);
    return RSP_OK;
}

static rsp_status write_at(spool *s, int64_t at, const char *bytes, int64_t length) {
    for (int64_t done = 0; done < length;) {
        int64_t written = pwrite(s->descriptor, bytes + done, (size_t)(length - done), at + done);
        if (written < 0 && errno != EINTR) return fail("write");
        done += rsp_max(written, 0);
    }
    return RSP_OK;
}

static int64_t tail_start(const spool *s) { return s->length - s->tail.count; }

rsp_status spool_append(spool *s, const void *bytes, int64_t length) {
    if (length == 0) return RSP_OK;
    if (s->tail.count + length <= MOST_HELD_BYTES) {
        RSP_TRY(bytes_append(&s->tail, bytes, length));
    } else {
        if (!s->has_file) RSP_TRY(create_file(s));
        RSP_TRY(write_at(s, tail_start(s), s->tail.items, s->tail.count));
        RSP_TRY(write_at(s, s->length, bytes, length));
        s->tail.count = 0;
    }
    s->length += length;
    return RSP_OK;
}

rsp_status spool_read(const spool *s, int64_t at, void *bytes, int64_t length) {
    int64_t in_file = rsp_clamp(tail_start(s) - at, 0, length);
    if (file_read_at(s->descriptor, at, bytes, in_file) != in_file)
        return FILE_FAIL("read a temporary file in", temporary_folder());
    if (in_file < length)
        memcpy((char *)bytes + in_file, s->tail.items + (at + in_file - tail_start(s)),
               (size_t)(length - in_file));
    return RSP_OK;
}

rsp_status spool_overwrite(spool *s, int64_t at, const void *bytes, int64_t length) {
    int64_t in_file = rsp_clamp(tail_start(s) - at, 0, length);
    if (in_file < length)
        memcpy(s->tail.items + (at + in_file - tail_start(s)), (const char *)bytes + in_file,
               (size_t)(length - in_file));
    return write_at(s, at, bytes, in_file);
}

void spool_free(spool *s) {
    if (s->has_file) close(s->descriptor);
    free(s->tail.items);
    *s = (spool){0};
}
