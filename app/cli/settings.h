/* The options as a JSON object, whose keys are their names without the leading dashes: what --config reads
 * and a run writes. And comparing them, between ranks and between a run and its checkpoint. */
#ifndef APP_CLI_SETTINGS_H
#define APP_CLI_SETTINGS_H

#include "cli/options.h"

/* Sets what `words` did not: from `file`, which may be NULL, or else by default. Texts point into the file.
 */
rsp_status settings_read(json *file, const char *path, unsigned subcommand, char *const *words,
                         options *given);

/* Release `*made`, also after a failure. */
rsp_status settings_make(const options *given, unsigned subcommand, json **made);

/* Collective. A run that resumes keeps these settings of rank 0's `earlier`, unless they are given. */
rsp_status settings_inherit(rsp_group *group, json *earlier, options *given);

/* Collective: a launcher can give its ranks different flags. */
rsp_status settings_agree(rsp_group *group, const options *given, unsigned subcommand);

/* Fails, naming it, if an option that shapes the result differs from an earlier run's settings. */
rsp_status settings_compare(const options *given, json *earlier, const char *path);

#endif
