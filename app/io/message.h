/* Lines for the user on standard error. They quote users' files, which must not steer a terminal. */
#ifndef APP_IO_MESSAGE_H
#define APP_IO_MESSAGE_H

/* Prints "ringspan: ..." as one line, with control characters and invalid UTF-8 escaped as \xNN. */
void message_print(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* "1.5 GiB", written into `text`. */
enum { BYTES_TEXT = 32 };
const char *bytes_as_text(double bytes, char text[BYTES_TEXT]);

#endif
