/* Parses a command line and prints its help, by a table of options. */
#include "options/arguments.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

enum { PHRASE_BYTES = 256, HELP_COLUMN = 26 };

/* "FILE", "constant|linear|cosine", or nothing. */
static const char *name_value(const option *entry, char phrase[PHRASE_BYTES]) {
    int length = snprintf(phrase, PHRASE_BYTES, "%s", entry->value_name ? entry->value_name : "");
    for (int i = 0; entry->choices && entry->choices[i] && length < PHRASE_BYTES; i++)
        length += snprintf(phrase + length, (size_t)(PHRASE_BYTES - length), "%s%s", i ? "|" : "",
                           entry->choices[i]);
    return phrase;
}

/* Values */

static rsp_status refuse_number(const option *entry, const char *noun, const char *text) {
    if (isinf(entry->highest))
        return RSP_FAIL(RSP_INVALID, "%s takes %s of at least %.15g, not '%s'", entry->name, noun,
                        entry->lowest, text);
    return RSP_FAIL(RSP_INVALID, "%s takes %s from %.15g to %.15g, not '%s'", entry->name, noun,
                    entry->lowest, entry->highest, text);
}

static bool read_number(const option *entry, const char *text, double *number) {
    char *end;
    *number = strtod(text, &end);
    return end > text && !*end && isfinite(*number) && *number >= entry->lowest && *number <= entry->highest;
}

static rsp_status set_text(const option *entry, const char *text, void *field) {
    *(const char **)field = text;
    return text[0] ? RSP_OK : RSP_FAIL(RSP_INVALID, "%s has an empty value", entry->name);
}

static rsp_status set_integer(const option *entry, const char *text, void *field) {
    double number;
    char *end;
    bool in_range = read_number(entry, text, &number);
    errno = 0;
    int64_t integer = strtoll(text, &end, 10);
    /* 1e3 will do, as long as a double holds it exactly. */
    if (!in_range || (*end ? number != floor(number) || fabs(number) > 0x1p53 : errno != 0))
        return refuse_number(entry, "an integer", text);
    *(int64_t *)field = *end ? (int64_t)number : integer;
    return RSP_OK;
}

static rsp_status set_real(const option *entry, const char *text, void *field) {
    return read_number(entry, text, field) ? RSP_OK : refuse_number(entry, "a number", text);
}

static rsp_status set_choice(const option *entry, const char *text, void *field) {
    for (int i = 0; entry->choices[i]; i++)
        if (strcmp(entry->choices[i], text) == 0) {
            *(int *)field = i;
            return RSP_OK;
        }
    char phrase[PHRASE_BYTES];
    return RSP_FAIL(RSP_INVALID, "%s takes %s, not '%s'", entry->name, name_value(entry, phrase), text);
}

static rsp_status set_switch(const option *entry, const char *text, void *field) {
    *(bool *)field = true;
    return text ? RSP_FAIL(RSP_INVALID, "%s takes no value, but has '%s'", entry->name, text) : RSP_OK;
}

rsp_status option_set(const option *entry, const char *text, void *values) {
    static rsp_status (*const SETTERS[])(const option *, const char *, void *) = {
        [OPTION_TEXT] = set_text,     [OPTION_INTEGER] = set_integer, [OPTION_REAL] = set_real,
        [OPTION_CHOICE] = set_choice, [OPTION_SWITCH] = set_switch,
    };
    if (!text && entry->kind != OPTION_SWITCH) return RSP_FAIL(RSP_INVALID, "%s needs a value", entry->name);
    void *field = (char *)values + entry->field;
    if (!entry->is_list) return SETTERS[entry->kind](entry, text, field);
    value_list *list = field;
    if (list->count == MOST_VALUES)
        return RSP_FAIL(RSP_INVALID, "%s takes at most %d values", entry->name, MOST_VALUES);
    int64_t at = list->count++;
    return SETTERS[entry->kind](entry, text,
                                entry->kind == OPTION_TEXT ? (void *)&list->texts[at] : &list->reals[at]);
}

/* Words */

/* Whether the word is this option, as --name or --name=value. A value never starts with two dashes. */
static bool names(const char *word, const option *entry) {
    size_t length = strlen(entry->name);
    return strncmp(word, entry->name, length) == 0 && (word[length] == '\0' || word[length] == '=');
}

bool option_is_given(const option *entry, char *const *words) {
    while (*words && !names(*words, entry)) words++;
    return *words;
}

static bool is_option(const char *word) { return strncmp(word, "--", 2) == 0; }

rsp_status arguments_take(const option *table, unsigned subcommand, char *const *words, void *values) {
    for (char *const *rest = words; *rest;) {
        const char *word = *rest++, *equals = strchr(word, '='), *text = equals ? equals + 1 : NULL;
        const option *entry = table;
        while (entry->name && !(option_is_taken(entry, subcommand) && names(word, entry))) entry++;
        if (!entry->name)
            return RSP_FAIL(RSP_INVALID, "%s '%s'",
                            word[0] == '-' ? "unknown option" : "no option comes before", word);
        if (!entry->is_list && option_is_given(entry, rest))
            return RSP_FAIL(RSP_INVALID, "%s is given twice", entry->name);
        if (!text && entry->kind != OPTION_SWITCH && *rest && !is_option(*rest)) text = *rest++;
        RSP_TRY(option_set(entry, text, values));
        while (entry->is_list && *rest && !is_option(*rest)) RSP_TRY(option_set(entry, *rest++, values));
    }
    return RSP_OK;
}

rsp_status arguments_complete(const option *table, unsigned subcommand, char *const *words,
                              const bool *is_set, void *values) {
    for (const option *entry = table; entry->name; entry++) {
        if (!option_is_taken(entry, subcommand) || option_is_given(entry, words) ||
            (is_set && is_set[entry - table]))
            continue;
        if (entry->required_by & subcommand) return RSP_FAIL(RSP_INVALID, "%s is required", entry->name);
        if (entry->default_value) RSP_TRY(option_set(entry, entry->default_value, values));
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
    for (const option *entry = table; entry->name; entry++)
        if (entry->required_by & subcommand) printf(" %s %s", entry->name, name_value(entry, phrase));
}

void arguments_print_options(const option *table, unsigned subcommand) {
    char phrase[PHRASE_BYTES];
    for (const option *entry = table; entry->name; entry++) {
        if (!option_is_taken(entry, subcommand)) continue;
        int column = printf("  %s %s", entry->name, name_value(entry, phrase));
        if (column + 2 > HELP_COLUMN) {
            putchar('\n');
            column = 0;
        }
        printf("%*s%s", HELP_COLUMN - column, "", entry->help);
        if (entry->default_value) printf(" (default: %s)", entry->default_value);
        putchar('\n');
    }
}
