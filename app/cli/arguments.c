#include "cli/arguments.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

enum { PHRASE_BYTES = 256, HELP_COLUMN = 26 };

/* "FILE", "constant|linear|cosine", or nothing. */
static const char *name_value(const option *row, char phrase[PHRASE_BYTES]) {
    int length = snprintf(phrase, PHRASE_BYTES, "%s", row->value_name ? row->value_name : "");
    for (int i = 0; row->choices && row->choices[i] && length < PHRASE_BYTES; i++)
        length +=
            snprintf(phrase + length, (size_t)(PHRASE_BYTES - length), "%s%s", i ? "|" : "", row->choices[i]);
    return phrase;
}

/* Values */

static rsp_status refuse_number(const option *row, const char *noun, const char *text) {
    if (isinf(row->highest))
        return RSP_FAIL(RSP_INVALID, "%s takes %s of at least %.15g, not '%s'", row->name, noun, row->lowest,
                        text);
    return RSP_FAIL(RSP_INVALID, "%s takes %s from %.15g to %.15g, not '%s'", row->name, noun, row->lowest,
                    row->highest, text);
}

static bool read_number(const option *row, const char *text, double *number) {
    char *end;
    *number = strtod(text, &end);
    return end > text && !*end && isfinite(*number) && *number >= row->lowest && *number <= row->highest;
}

static rsp_status set_text(const option *row, const char *text, void *field) {
    *(const char **)field = text;
    return text[0] ? RSP_OK : RSP_FAIL(RSP_INVALID, "%s has an empty value", row->name);
}

static rsp_status set_integer(const option *row, const char *text, void *field) {
    double number;
    char *end;
    bool in_range = read_number(row, text, &number);
    errno = 0;
    int64_t integer = strtoll(text, &end, 10);
    /* 1e3 will do, as long as a double holds it exactly. */
    if (!in_range || (*end ? number != floor(number) || fabs(number) > 0x1p53 : errno != 0))
        return refuse_number(row, "an integer", text);
    *(int64_t *)field = *end ? (int64_t)number : integer;
    return RSP_OK;
}

static rsp_status set_real(const option *row, const char *text, void *field) {
    return read_number(row, text, field) ? RSP_OK : refuse_number(row, "a number", text);
}

static rsp_status set_choice(const option *row, const char *text, void *field) {
    for (int i = 0; row->choices[i]; i++)
        if (strcmp(row->choices[i], text) == 0) {
            *(int *)field = i;
            return RSP_OK;
        }
    char phrase[PHRASE_BYTES];
    return RSP_FAIL(RSP_INVALID, "%s takes %s, not '%s'", row->name, name_value(row, phrase), text);
}

static rsp_status set_switch(const option *row, const char *text, void *field) {
    *(bool *)field = true;
    return text ? RSP_FAIL(RSP_INVALID, "%s takes no value, but has '%s'", row->name, text) : RSP_OK;
}

rsp_status option_set(const option *row, const char *text, void *values) {
    static rsp_status (*const SETTERS[])(const option *, const char *, void *) = {
        [OPTION_TEXT] = set_text,     [OPTION_INTEGER] = set_integer, [OPTION_REAL] = set_real,
        [OPTION_CHOICE] = set_choice, [OPTION_SWITCH] = set_switch,
    };
    if (!text && row->kind != OPTION_SWITCH) return RSP_FAIL(RSP_INVALID, "%s needs a value", row->name);
    void *field = (char *)values + row->field;
    if (!row->is_list) return SETTERS[row->kind](row, text, field);
    value_list *list = field;
    if (list->count == MOST_VALUES)
        return RSP_FAIL(RSP_INVALID, "%s takes at most %d values", row->name, MOST_VALUES);
    int64_t at = list->count++;
    return SETTERS[row->kind](row, text,
                              row->kind == OPTION_TEXT ? (void *)&list->texts[at] : &list->reals[at]);
}

/* Words */

/* Whether the word is this option, as --name or --name=value. A value never starts with two dashes. */
static bool names(const char *word, const option *row) {
    size_t length = strlen(row->name);
    return strncmp(word, row->name, length) == 0 && (word[length] == '\0' || word[length] == '=');
}

bool option_is_given(const option *row, char *const *words) {
    while (*words && !names(*words, row)) words++;
    return *words;
}

static bool is_option(const char *word) { return strncmp(word, "--", 2) == 0; }

rsp_status arguments_take(const option *table, unsigned subcommand, char *const *words, void *values) {
    for (char *const *rest = words; *rest;) {
        const char *word = *rest++, *equals = strchr(word, '='), *text = equals ? equals + 1 : NULL;
        const option *row = table;
        while (row->name && !(option_is_taken(row, subcommand) && names(word, row))) row++;
        if (!row->name)
            return RSP_FAIL(RSP_INVALID, "%s '%s'",
                            word[0] == '-' ? "unknown option" : "no option comes before", word);
        if (!row->is_list && option_is_given(row, rest))
            return RSP_FAIL(RSP_INVALID, "%s is given twice", row->name);
        if (!text && row->kind != OPTION_SWITCH && *rest && !is_option(*rest)) text = *rest++;
        RSP_TRY(option_set(row, text, values));
        while (row->is_list && *rest && !is_option(*rest)) RSP_TRY(option_set(row, *rest++, values));
    }
    return RSP_OK;
}

rsp_status arguments_complete(const option *table, unsigned subcommand, char *const *words,
                              const bool *is_set, void *values) {
    for (const option *row = table; row->name; row++) {
        if (!option_is_taken(row, subcommand) || option_is_given(row, words) ||
            (is_set && is_set[row - table]))
            continue;
        if (row->required_by & subcommand) return RSP_FAIL(RSP_INVALID, "%s is required", row->name);
        if (row->default_value) RSP_TRY(option_set(row, row->default_value, values));
    }
    return RSP_OK;
}

rsp_status arguments_parse(const option *table, unsigned subcommand, char *const *words, void *values) {
    RSP_TRY(arguments_take(table, subcommand, words, values));
    return arguments_complete(table, subcommand, words, NULL, values);
}

/* Help */

void arguments_print_usage(const option *table, unsigned subcommand) {
    char phrase[PHRASE_BYTES];
    for (const option *row = table; row->name; row++)
        if (row->required_by & subcommand) printf(" %s %s", row->name, name_value(row, phrase));
}

void arguments_print_options(const option *table, unsigned subcommand) {
    char phrase[PHRASE_BYTES];
    for (const option *row = table; row->name; row++) {
        if (!option_is_taken(row, subcommand)) continue;
        int column = printf("  %s %s", row->name, name_value(row, phrase));
        if (column + 2 > HELP_COLUMN) {
            putchar('\n');
            column = 0;
        }
        printf("%*s%s", HELP_COLUMN - column, "", row->help);
        if (row->default_value) printf(" (default: %s)", row->default_value);
        putchar('\n');
    }
}
