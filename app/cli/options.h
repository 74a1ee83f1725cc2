/* Every option of every subcommand. A new one is a field here and a row in options.c. */
#ifndef APP_CLI_OPTIONS_H
#define APP_CLI_OPTIONS_H

#include "cli/arguments.h"

/* The subcommands, a bit each. */
enum { TOKENIZE = 1 << 0 };

/* A field whose option has no default and was not given is zero. */
typedef struct options {
    const char *model, *data, *out;
} options;

extern const option OPTIONS[];

/* A subcommand is a file of its own, and a row in main.c. */
rsp_status run_tokenize(const options *given);

#endif
