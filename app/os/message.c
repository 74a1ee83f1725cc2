/* Prints messages. They quote users' files, whose control characters must not reach a terminal. */
#include "os/message.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static bool is_control(int32_t character) {
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

void message_print(const char *format, ...) {
    char raw[RSP_ERROR_BYTES], escaped[4 * RSP_ERROR_BYTES], *end = escaped;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);

    for (int64_t at = 0, length = (int64_t)strlen(raw); at < length;) {
        int32_t character;
        int64_t bytes = utf8proc_iterate((const uint8_t *)raw + at, length - at, &character);
        if (bytes < 0 || is_control(character))
            end += sprintf(end, "\\x%02x", (uint8_t)raw[at++]);
        else
            while (bytes-- > 0) *end++ = raw[at++];
    }
    /* One write, so that the lines of several ranks do not mix. */
    fprintf(stderr, "ringspan: %.*s\n", (int)(end - escaped), escaped);
}

const char *bytes_as_text(double bytes, char text[BYTES_TEXT]) {
    static const char *const UNITS[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1000 && unit < 4; unit++) bytes /= 1024;
    int decimals = unit == 0 || bytes >= 100 ? 0 : bytes >= 10 ? 1 : 2;
    snprintf(text, BYTES_TEXT, "%.*f %s", decimals, bytes, UNITS[unit]);
    return text;
}
