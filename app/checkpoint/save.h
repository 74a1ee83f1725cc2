/* Declares how checkpoints and the model are saved in a run's folder. Each appears whole or not at all, and
 * all calls are collective. */
#ifndef APP_CHECKPOINT_SAVE_H
#define APP_CHECKPOINT_SAVE_H

#include "checkpoint/run_folder.h"

/* What a checkpoint holds. */
typedef struct training_state {
    int64_t step; /* the last that is done */
    engine engine;
    optimizer optimizer;
    data_position *positions; /* after that step */
} training_state;

rsp_status write_checkpoint(const run_folder *run, const training_state *state);

/* Reads the checkpoint that the run starts from. */
rsp_status read_checkpoint(const run_folder *run, training_state *state);
rsp_status write_model(const run_folder *run, const training_state *state);
rsp_status write_gradients(const run_folder *run, const training_state *state);

/* Reads the run's finished model, which is in fp32, and writes it again in the type of --save-type. */
rsp_status convert_model(const run_folder *run, training_state *state);

#endif
