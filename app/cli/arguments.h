/* Reads a command line into a struct, and prints its help, from one table of options. */
#ifndef APP_CLI_ARGUMENTS_H
#define APP_CLI_ARGUMENTS_H

#include "base/status.h"

/* Each with the type of the field that it fills. */
typedef enum option_kind {
    OPTION_TEXT,    /* const char * */
    OPTION_INTEGER, /* int64_t */
    OPTION_REAL,    /* double */
    OPTION_CHOICE,  /* int, or an enum: the name's index among the choices */
    OPTION_SWITCH,  /* bool */
} option_kind;

/* A table ends with a row of zeros. Rows may share a name if no subcommand takes both. */
typedef struct option {
    const char *name;       /* with its dashes */
    const char *value_name; /* for the help; choices and switches need none */
    option_kind kind;
    size_t field;                   /* its offset in the struct */
    const char *default_value;      /* as a user would write it; without one, the field is left as it is */
    double lowest, highest;         /* of a number, both allowed; `highest` may be INFINITY */
    const char *const *choices;     /* ended by NULL */
    unsigned taken_by, required_by; /* sets of subcommands, a bit each; those that require it take it */
    const char *help;
} option;

/* `words` are those after the subcommand, ended by NULL. Texts point into them. */
rsp_status arguments_parse(const option *table, unsigned subcommand, char *const *words, void *values);

/* To standard output: the required options on the current line, and a list of all. */
void arguments_print_usage(const option *table, unsigned subcommand);
void arguments_print_options(const option *table, unsigned subcommand);

#endif
