/* Declares the folder that `train` writes to. It holds nothing that is in the way or, with --resume, the
 * run's own earlier work. Only rank 0 calls these. */
#ifndef APP_CHECKPOINT_RUN_FOLDER_H
#define APP_CHECKPOINT_RUN_FOLDER_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/side_files.h"
#include "options/options.h"

#define MODEL_FOLDER "model"
#define SETTINGS_FILE "settings.json"

/* The caller sets the first three in a zeroed one. */
typedef struct run_folder {
    const options *given;
    const source_model *model;
    const dataset *data;
    json *settings;
    side_files side_files;
    checkpoint start; /* the other ranks know only its step */
    bool is_finished;
    bool only_converts; /* the run only changes the type of a finished model that no checkpoint holds */
    bool had_settings;  /* before this start; they may be a file of the user's */
    bool is_locked;
    int lock;
    char trace[PATH_MAX], gradients[PATH_MAX]; /* where they go, if they are wanted */
} run_folder;

/* Refuses outputs that could not be written, before any time is spent on the inputs. With --resume it also
 * finds the newest checkpoint. It changes nothing. */
rsp_status run_folder_check(run_folder *folder);

/* For --resume, once the inputs are read: finds where the run stands, and refuses to go on as another run. */
rsp_status run_folder_examine(run_folder *folder);

/* Makes the folder, and locks other runs out of it. */
rsp_status run_folder_claim(run_folder *folder);

/* Puts the folder back to the step that the run starts from, and writes the settings. */
rsp_status run_folder_rewind(const run_folder *folder);

/* Removes what a killed run had half written or half removed. */
rsp_status run_folder_remove_temporaries(const char *out);
void run_folder_free(run_folder *folder);

#endif
