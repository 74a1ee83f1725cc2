/* The error text of each thread, which is the only state that the library keeps. */
#include <ringspan/base.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[RSP_ERROR_BYTES];

const char *rsp_last_error(void) { return last_error; }

void rsp_set_error(const char *format, ...) {
    char text[RSP_ERROR_BYTES]; /* an argument may point into last_error */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(last_error, text, strlen(text) + 1);
}
