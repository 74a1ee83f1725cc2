/* Declares the table of options by which a command line is read into a struct. */
#ifndef APP_OPTIONS_ARGUMENTS_H
#define APP_OPTIONS_ARGUMENTS_H

#include "base/status.h"

/* Each kind is listed with the type of the field that it fills. */
typedef enum option_kind {
    OPTION_TEXT,    /* const char * */
    OPTION_INTEGER, /* int64_t */
    OPTION_REAL,    /* double */
    OPTION_CHOICE,  /* int, or an enum: the name's index among the choices */
    OPTION_SWITCH,  /* bool */
} option_kind;

/* An option's scope tells who must give it the same value. */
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
    unsigned taken_by, required_by; /* bit sets of subcommands; one that requires the option also takes it */
    const char *help;
    option_scope scope;
    bool is_list;
    bool follows_device; /* its default does, so it is among a run's settings only if it was given */
} option;

static inline bool option_is_taken(const option *entry, unsigned subcommand) {
    return (entry->taken_by | entry->required_by) & subcommand;
}

/* Sets a field, or adds to a list. A switch has no text. */
rsp_status option_set(const option *entry, const char *text, void *values);

/* Whether the option is among the words of the command line. */
bool option_is_given(const option *entry, char *const *words);

/* `words` are those after the subcommand, ended by NULL. Texts point into them. */
rsp_status arguments_parse(const option *table, unsigned subcommand, char *const *words, void *values);

/* The two halves of arguments_parse. The second sets the defaults of all options that are not among the
 * words, nor marked in `is_set`, which is indexed by row and may be NULL. */
rsp_status arguments_take(const option *table, unsigned subcommand, char *const *words, void *values);
rsp_status arguments_complete(const option *table, unsigned subcommand, char *const *words,
                              const bool *is_set, void *values);

/* Prints to standard output the required options on the current line, and then a list of all options. */
void arguments_print_usage(const option *table, unsigned subcommand);
void arguments_print_options(const option *table, unsigned subcommand);

#endif
