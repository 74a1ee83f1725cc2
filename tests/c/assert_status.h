/* cmocka, and assertions on calls that return a status. */
#ifndef TESTS_ASSERT_STATUS_H
#define TESTS_ASSERT_STATUS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ringspan/base.h>
#include <string.h>

#define assert_ok(call) assert_string_equal((call) == RSP_OK ? "" : rsp_last_error(), "")

#define assert_refused(call, status, phrase)                                                          \
    do {                                                                                              \
        assert_int_equal(call, status);                                                               \
        if (!strstr(rsp_last_error(), phrase)) fail_msg("'%s' lacks '%s'", rsp_last_error(), phrase); \
    } while (0)

#endif
