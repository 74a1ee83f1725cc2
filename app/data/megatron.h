/* Declares Megatron's indexed format. NAME.bin holds ids. NAME.idx holds a header and then, all unaligned:
 *
 *     int32 lengths[sequences]       in tokens
 *     int64 offsets[sequences]       in bytes of NAME.bin
 *     int64 boundaries[boundaries]   a document is the sequences from one of these to the next
 *     int8  modes[sequences]         in multimodal data only; 0 is text
 *
 * The format is little-endian, and so must the machine be. */
#ifndef APP_DATA_MEGATRON_H
#define APP_DATA_MEGATRON_H

#include <limits.h>

#include "data/corpus.h"

#define MEGATRON_MAGIC "MMIDIDX\0\0"
enum { MEGATRON_VERSION = 1 };

typedef struct __attribute__((packed)) megatron_header {
    char magic[sizeof MEGATRON_MAGIC - 1];
    uint64_t version;
    uint8_t type;
    uint64_t sequences, boundaries;
} megatron_header;

typedef struct megatron_pair {
    char ids[PATH_MAX], index[PATH_MAX];
} megatron_pair;

/* Makes both paths from either of them, or from their common prefix. */
rsp_status megatron_name(const char *path, megatron_pair *pair);

/* Writes both files or neither, and replaces none. Documents with labels are refused. */
rsp_status megatron_write(const megatron_pair *pair, const corpus *data, int64_t vocabulary);

#endif
