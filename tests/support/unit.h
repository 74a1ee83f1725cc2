/* cmocka, with what it wants included first, and checks that say why they failed. */
#ifndef TESTS_UNIT_H
#define TESTS_UNIT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "base/memory.h"
#include "support/numbers.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* cmocka's failure jumps away, which the static analyser cannot see. */
#define REQUIRE(condition, ...)    \
    do {                           \
        if (!(condition)) {        \
            fail_msg(__VA_ARGS__); \
            abort();               \
        }                          \
    } while (0)

#define assert_ok(call) REQUIRE((call) == RSP_OK, "%s", rsp_last_error())

#define assert_error(call, status, phrase)                                                                 \
    REQUIRE((call) == (status) && strstr(rsp_last_error(), phrase), "not status %d with '%s': %s", status, \
            phrase, rsp_last_error())

#define assert_near(got, want, limit) \
    REQUIRE(fabs((double)(got) - (want)) <= (limit), "%.9g is not %.9g", (double)(got), (double)(want))

#endif
