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

/* How far a value reaches, which tells who must have the same. */
typedef enum option_scope {
    OF_RESULT, /* every rank, and a run that resumes */
    OF_JOB,    /* every rank; of a text, only whether it is given */
    OF_CALL,   /* the same, and it is not among a run's settings */
    OF_RANK,   /* nobody */
} option_scope;

/* The field of an option that takes several texts or numbers. */
enum { MOST_VALUES = 1024 };
typedef struct value_list {
    int64_t count;
    union {
        const char *texts[MOST_VALUES];
        double reals[MOST_VALUES];
    };
} value_list;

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
    option_scope scope;
    bool is_list;
} option;

static inline bool option_is_taken(const option *row, unsigned subcommand) {
    return (row->taken_by | row->required_by) & subcommand;
}

/* Sets a field, or adds to a list. A switch has no text. */
rsp_status option_set(const option *row, const char *text, void *values);

/* Whether it is among the words. */
bool option_is_given(const option *row, char *const *words);

/* `words` are those after the subcommand, ended by NULL. Texts point into them. */
rsp_status arguments_parse(const option *table, unsigned subcommand, char *const *words, void *values);

/* Its two halves. The second sets defaults, for all but the words and what `is_set` marks by row, if not
 * NULL. */
rsp_status arguments_take(const option *table, unsigned subcommand, char *const *words, void *values);
rsp_status arguments_complete(const option *table, unsigned subcommand, char *const *words,
                              const bool *is_set, void *values);

/* To standard output: the required options on the current line, and a list of all. */
void arguments_print_usage(const option *table, unsigned subcommand);
void arguments_print_options(const option *table, unsigned subcommand);

#endif
