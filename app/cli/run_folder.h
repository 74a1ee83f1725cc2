/* What `train` finds at --out: nothing in its way, or with --resume its own earlier work. For rank 0. */
#ifndef APP_CLI_RUN_FOLDER_H
#define APP_CLI_RUN_FOLDER_H

#include "cli/inputs.h"

/* Starts zeroed. */
typedef struct run_folder {
    checkpoint start;
    bool is_finished, only_converts, had_settings, is_locked;
    int lock;
    char trace[PATH_MAX], gradients[PATH_MAX]; /* where they go, if they are wanted */
} run_folder;

/* Found out before the inputs are read, a path that cannot be written costs no time. With --resume it also
 * finds the newest checkpoint. Changes nothing. */
rsp_status run_folder_check(run_folder *folder, const options *given);

/* For --resume: finds where the run stands, and refuses to go on as another one. `settings` are this run's.
 */
rsp_status run_folder_examine(run_folder *folder, const options *given, json *settings, const inputs *in);

/* Makes the folder, and keeps other runs out of it. */
rsp_status run_folder_claim(run_folder *folder, const options *given);
void run_folder_free(run_folder *folder);

#endif
