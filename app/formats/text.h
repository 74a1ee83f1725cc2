/* Declares the reading of text files, which are brought to one form: UTF-8 with LF and no byte order mark. */
#ifndef APP_FORMATS_TEXT_H
#define APP_FORMATS_TEXT_H

#include "os/bytes.h"

/* A file in UTF-8, which may be compressed. Anything else is an error that says what the file is. */
typedef struct text_stream text_stream;

/* `path` must outlive the stream. Close `*opened`, also after a failure. */
rsp_status text_open(const char *path, text_stream **opened);

/* Appends whole characters, until the list holds at least `wanted` bytes or the file has ended. */
rsp_status text_read(text_stream *in, int64_t wanted, byte_list *text);
bool text_has_ended(const text_stream *in);

/* Takes the status of the reading, and returns it or a failure that explains it better. */
rsp_status text_close(text_stream *in, rsp_status status);

/* The longest text that is held in memory at once. */
enum { TEXT_MOST_MIB = 256, TEXT_MOST_BYTES = TEXT_MOST_MIB << 20 };

/* Reads a whole file into an empty list. Free `text->items`, also after a failure. */
rsp_status text_read_file(const char *path, byte_list *text);

/* Decodes the character at `at` and returns its bytes, or a negative number where the text is not UTF-8. */
int64_t text_decode(byte_span text, int64_t at, int32_t *character);

enum { TEXT_LONGEST_CHARACTER = 4 };

/* Returns how many bytes it wrote. */
int64_t text_encode(int32_t character, char *bytes);
rsp_status text_append_character(byte_list *text, int32_t character);

#endif
