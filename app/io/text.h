/* Text files as people save them, brought to one form: UTF-8 with LF and no byte order mark. */
#ifndef APP_IO_TEXT_H
#define APP_IO_TEXT_H

#include "io/bytes.h"

/* Reads UTF-8, or UTF-16 or UTF-32 with a byte order mark, into an empty list. Anything else is an error that
 * says what the file is. Free `text->items`, also after a failure. */
rsp_status text_read_file(const char *path, byte_list *text);

int64_t text_count_newlines(byte_span text);

/* Decodes the character at `at` and returns its bytes, or a negative number where the text is not UTF-8. */
int64_t text_decode(byte_span text, int64_t at, int32_t *character);

enum { TEXT_LONGEST_CHARACTER = 4 };

/* Returns how many bytes it wrote. */
int64_t text_encode(int32_t character, char bytes[TEXT_LONGEST_CHARACTER]);
rsp_status text_append_character(byte_list *text, int32_t character);

#endif
