#include <math.h>

#include "launch/launch.h"
#include "native.h"
#include "os/message.h"

#define COUNT(flag, field, default_value) \
    { flag, "N", OPTION_INTEGER, offsetof(request, field), default_value, 0, INFINITY, .taken_by = 1 }
#define SWITCH(flag, field) \
    { flag, NULL, OPTION_SWITCH, offsetof(request, field), .taken_by = 1 }

static const option REQUEST[] = {
    {"--folder", "DIR", OPTION_TEXT, offsetof(request, folder), .taken_by = 1},
    {"--type", NULL, OPTION_CHOICE, offsetof(request, type), "fp32",
     .choices = (const char *const[]){"fp32", "bf16", "fp16", NULL}, .taken_by = 1},
    COUNT("--repeats", repeats, "3"),
    COUNT("--threads", threads, "1"),
    COUNT("--cp", degree, "1"),
    COUNT("--rows", rows, "0"),
    COUNT("--columns", columns, "0"),
    COUNT("--depth", depth, "0"),
    COUNT("--heads", heads, "8"),
    COUNT("--kv-heads", kv_heads, "8"),
    COUNT("--dim", dim, "64"),
    COUNT("--documents", documents, "1"),
    COUNT("--window", window, "0"),
    SWITCH("--transpose-a", transpose_a),
    SWITCH("--transpose-b", transpose_b),
    SWITCH("--forward-only", forward_only),
    {0},
};

rsp_status load_array(const request *r, const char *name, int64_t bytes, void **data) {
    if (!(*data = rsp_allocate(bytes, 1))) return RSP_NO_MEMORY;
    const char *path = PATH_IN(r->folder, name);
    FILE *stream = fopen(path, "rb");
    if (!stream) return FILE_FAIL("open", path);
    bool whole = fread(*data, 1, (size_t)bytes, stream) == (size_t)bytes;
    fclose(stream);
    return whole ? RSP_OK : RSP_FAIL(RSP_INVALID, "%s is too short", path);
}

rsp_status store_array(const request *r, const char *name, const void *data, int64_t bytes) {
    const char *path = PATH_IN(r->folder, name);
    return path_exists(path) ? RSP_OK : file_write(path, (byte_span){data, bytes});
}

static rsp_status run(char **words) {
    request r = {.folder = "."};
    if (!words[0]) return RSP_FAIL(RSP_INVALID, "say peak, product or attention");
    RSP_TRY(arguments_parse(REQUEST, 1, words + 1, &r));
    return strcmp(words[0], "peak") == 0      ? time_peak(&r)
           : strcmp(words[0], "product") == 0 ? time_product(&r)
                                              : time_attention(&r);
}

int main(int count, char **words) {
    rsp_status status = run(count > 0 ? words + 1 : words);
    if (status != RSP_OK) message_print("%s", rsp_last_error());
    launch_end(status);
    return status != RSP_OK;
}
