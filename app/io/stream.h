/* A file's bytes from first to last, unpacked if its signature says gzip or zstd. It may be a pipe. */
#ifndef APP_IO_STREAM_H
#define APP_IO_STREAM_H

#include "io/bytes.h"

enum { STREAM_BLOCK_BYTES = 1 << 16 };

typedef struct byte_stream byte_stream;

/* `path` must outlive the stream. Close `*opened`, also after a failure. */
rsp_status stream_open(const char *path, byte_stream **opened);

/* Appends a block, or less if the stream has then ended. */
rsp_status stream_read(byte_stream *in, byte_list *bytes);
bool stream_has_ended(const byte_stream *in);

/* Takes the status of the reading and returns it, unless damaged compression turns out to be its cause. */
rsp_status stream_close(byte_stream *in, rsp_status status);

#endif
