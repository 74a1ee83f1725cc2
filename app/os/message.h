/* Declares messages for the user, which go to standard error. */
#ifndef APP_OS_MESSAGE_H
#define APP_OS_MESSAGE_H

#include "base/status.h"

/* Prints "ringspan: ..." as one line, with control characters and invalid UTF-8 escaped as \xNN. */
void message_print(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Passes a status on. If it is a failure, "PLACE: " is put before the error text. */
static inline rsp_status error_in(const char *place, rsp_status status) {
    return status == RSP_OK ? RSP_OK : RSP_FAIL(status, "%s: %s", place, rsp_last_error());
}

/* For a probe whose failure is an answer, such as "this is no record". A lack of memory answers nothing. */
static inline rsp_status only_lack_of_memory(rsp_status status) {
    return status == RSP_NO_MEMORY ? status : RSP_OK;
}

static inline const char *plural(int64_t count) { return count == 1 ? "" : "s"; }

/* Gives a size as "1.5 GiB". The text lasts until the end of the enclosing block. */
enum { BYTES_TEXT = 32 };
#define SHOW_BYTES(bytes) bytes_as_text((double)(bytes), (char[BYTES_TEXT]){0})
const char *bytes_as_text(double bytes, char text[BYTES_TEXT]);

#endif
