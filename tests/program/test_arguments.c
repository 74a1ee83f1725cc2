/* Each kind of option, on a table of the test's own. */
#include <math.h>

#include "options/arguments.h"
#include "support/unit.h"

enum { FIRST = 1, SECOND = 2 };

typedef struct values {
    int64_t steps, seed;
    double rate;
    int schedule;
    bool resume;
} values;

static const char *const SCHEDULES[] = {"constant", "cosine", NULL};

static const option TABLE[] = {
    {"--steps", "N", OPTION_INTEGER, offsetof(values, steps), "7", 1, 5000, .taken_by = FIRST,
     .required_by = SECOND},
    {"--seed", "N", OPTION_INTEGER, offsetof(values, seed), NULL, 0, INFINITY, .taken_by = FIRST},
    {"--rate", "X", OPTION_REAL, offsetof(values, rate), "1e-3", -1, 1, .taken_by = FIRST},
    {"--schedule", NULL, OPTION_CHOICE, offsetof(values, schedule), "cosine", .choices = SCHEDULES,
     .taken_by = FIRST},
    {"--resume", NULL, OPTION_SWITCH, offsetof(values, resume), .taken_by = FIRST},
    {0},
};

#define PARSE(subcommand, into, ...) arguments_parse(TABLE, subcommand, (char *[]){__VA_ARGS__, NULL}, into)

static void defaults_fill_what_is_not_given(void **state) {
    (void)state;
    values given = {0};
    assert_ok(PARSE(FIRST, &given, NULL));
    assert_true(given.steps == 7 && given.seed == 0 && given.rate == 1e-3 && given.schedule == 1 &&
                !given.resume);
}

static void each_kind_fills_its_field(void **state) {
    (void)state;
    values given = {0};
    assert_ok(PARSE(FIRST, &given, "--resume", "--steps", "1e3", "--rate", "-0.5", "--schedule=constant",
                    "--seed", "9223372036854775807"));
    assert_true(given.steps == 1000 && given.rate == -0.5 && given.schedule == 0 && given.resume);
    assert_int_equal(given.seed, INT64_MAX);
}

static void a_bad_value_is_named_with_what_would_do(void **state) {
    (void)state;
    static char *const CASES[][2] = {
        {"--steps=0", "--steps takes an integer from 1 to 5000, not '0'"},
        {"--steps=5001", "not '5001'"},
        {"--steps=2.5", "not '2.5'"},
        {"--steps=4k", "not '4k'"},
        {"--steps=", "not ''"},
        {"--seed=9223372036854775808", "--seed takes an integer of at least 0"},
        {"--seed=1e30", "not '1e30'"},
        {"--rate=nan", "--rate takes a number from -1 to 1"},
        {"--rate=0,5", "not '0,5'"},
        {"--schedule=cos", "--schedule takes constant|cosine, not 'cos'"},
        {"--resume=no", "--resume takes no value"},
    };
    values given;
    for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++)
        assert_error(PARSE(FIRST, &given, CASES[i][0]), RSP_INVALID, CASES[i][1]);
}

static void each_subcommand_has_its_own_options(void **state) {
    (void)state;
    values given;
    assert_error(PARSE(SECOND, &given, NULL), RSP_INVALID, "--steps is required");
    assert_error(PARSE(SECOND, &given, "--steps=1", "--resume"), RSP_INVALID, "unknown option '--resume'");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_fill_what_is_not_given),
        cmocka_unit_test(each_kind_fills_its_field),
        cmocka_unit_test(a_bad_value_is_named_with_what_would_do),
        cmocka_unit_test(each_subcommand_has_its_own_options),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
