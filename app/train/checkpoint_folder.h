/* A run's checkpoints on disk, apart from their tensors: their names, state.json and checksums. Rank 0 alone
 * comes here. docs/checkpoints.md describes the format. */
#ifndef APP_TRAIN_CHECKPOINT_FOLDER_H
#define APP_TRAIN_CHECKPOINT_FOLDER_H

#include <limits.h>

#include "io/json.h"
#include "rows/rows.h"

#define CHECKPOINTS_FOLDER "checkpoints"
#define METRICS_FILE "metrics.jsonl"
#define FIRST_MOMENTS_FILE "first_moments.safetensors"
#define SECOND_MOMENTS_FILE "second_moments.safetensors"

/* A checkpoint that was found whole. */
typedef struct checkpoint {
    int64_t step; /* 0 if there is none */
    char folder[PATH_MAX];
    json *state, *settings; /* the first owns the second */
} checkpoint;

rsp_status checkpoint_path(char path[PATH_MAX], const char *out, int64_t step);

/* Adds state.json and the checksums to a folder that has all else. `origin` is the fingerprint of the weights
 * that the run started from. */
rsp_status checkpoint_seal(const char *folder, int64_t step, json *settings, uint64_t origin,
                           const inventory *data, const data_position *positions);

/* The newest that is whole. Each damaged one gets a warning, and if all are, that is an error. Free `found`,
 * also after a failure. */
rsp_status checkpoint_find(const char *out, checkpoint *found);
void checkpoint_free(checkpoint *found);

bool checkpoint_comes_from(const checkpoint *found, uint64_t origin);

/* Fails unless the data is what the checkpoint's run had. `positions` has one for each source, or is NULL. */
rsp_status checkpoint_positions(const checkpoint *found, const inventory *data, data_position *positions);

/* Moves those after `step`, which are damaged, out of the way of new ones. */
rsp_status checkpoints_set_aside(const char *out, int64_t step);

/* Remove one, or all but the newest. Files that a user has added or edited stay, under step-N.kept. */
rsp_status checkpoint_remove(const char *out, int64_t step);
rsp_status checkpoints_prune(const char *out, int64_t kept);

#endif
