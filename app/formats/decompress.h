/* Declares a stream of a file's bytes, decompressed if they start with the signature of gzip or zstd. The
 * file may be a pipe. */
#ifndef APP_FORMATS_DECOMPRESS_H
#define APP_FORMATS_DECOMPRESS_H

#include "os/bytes.h"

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
