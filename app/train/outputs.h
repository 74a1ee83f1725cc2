/* The checkpoints and the model in a run's folder. Each appears whole or not at all. All calls are
 * collective. */
#ifndef APP_TRAIN_OUTPUTS_H
#define APP_TRAIN_OUTPUTS_H

#include "train/training.h"

rsp_status write_checkpoint(const training *run, const training_state *state);

/* Removes the checkpoint of step `superseded`, unless that is 0, and those past --keep. */
rsp_status prune_checkpoints(const training *run, rsp_group *group, int64_t superseded);

/* From the run's `start`. */
rsp_status read_checkpoint(const training *run, training_state *state);

rsp_status write_model(const training *run, const training_state *state);

/* Reads the run's finished model, which is in fp32, and writes it again in the run's type. */
rsp_status convert_model(const training *run, training_state *state);

rsp_status write_gradients(const training *run, const training_state *state);

#endif
