/* Declares a run's checkpoints on disk, apart from their tensors: their names, state.json and checksums. Only
 * rank 0 calls these. docs/checkpoints.md describes the format. */
#ifndef APP_CHECKPOINT_CHECKPOINT_H
#define APP_CHECKPOINT_CHECKPOINT_H

#include <limits.h>

#include "formats/json.h"
#include "packing/rows.h"

#define CHECKPOINTS_FOLDER "checkpoints"
#define METRICS_FILE "metrics.jsonl"
#define FIRST_MOMENTS_FILE "first_moments.safetensors"
#define SECOND_MOMENTS_FILE "second_moments.safetensors"

/* A complete checkpoint that was found on disk. */
typedef struct checkpoint {
    int64_t step; /* 0 if there is none */
    char folder[PATH_MAX];
    json *state, *settings; /* `settings` points into the state */
} checkpoint;

rsp_status checkpoint_path(char path[PATH_MAX], const char *out, int64_t step);

/* Adds state.json and the checksums to a folder that has all its other files. `origin` is the fingerprint of
 * the weights that the run started from. */
rsp_status checkpoint_seal(const char *folder, int64_t step, json *settings, uint64_t origin,
                           const dataset *data, const data_position *positions);

/* Finds the newest complete checkpoint. It warns about each damaged one, and fails if all are damaged. Free
 * `found`, also after a failure. */
rsp_status checkpoint_find(const char *out, checkpoint *found);
void checkpoint_free(checkpoint *found);

bool checkpoint_comes_from(const checkpoint *found, uint64_t origin);

/* Fails unless the data is the same as in the checkpoint's run. Fills one of `positions` for each source,
 * unless that is NULL. */
rsp_status checkpoint_positions(const checkpoint *found, const dataset *data, data_position *positions);

/* Renames the checkpoints after `step`, which are damaged, so that new ones can take their names. */
rsp_status checkpoints_set_aside(const char *out, int64_t step);

/* These remove one checkpoint, or all but the newest. Files that a user has added or edited stay, under
 * step-N.kept. */
rsp_status checkpoint_remove(const char *out, int64_t step);
rsp_status checkpoints_prune(const char *out, int64_t kept);

#endif
