/* A rank's slices of the parameters and gradients, and the few whole units that it holds while it uses them.
 * As in FSDP, a unit is gathered just before its use, and its gradients are summed into the owners' slices
 * just after. Both run beside the computing. All calls are collective. */
#ifndef APP_MODEL_SHARDED_MODEL_H
#define APP_MODEL_SHARDED_MODEL_H

#include "model/layers.h"
#include "model/slices.h"

/* NULL for what the unit lacks. Backward adds to the gradients. */
typedef struct unit_view {
    const float *value[SLOTS];
    float *gradient[SLOTS];
} unit_view;

/* Room for one whole unit. While its gradients travel, `values` takes the parts that arrive. */
typedef struct lane {
    int64_t unit;
    enum { LANE_EMPTY, LANE_GATHERING, LANE_GATHERED, LANE_SUMMING } state;
    bool has_gradients;
    float *values, *gradients;
    rsp_transfer *transfers;
} lane;

/* One is for the embeddings and the head. Layers take turns in the others: one is in use, the next arrives,
 * and the last one's gradients leave. */
enum { LANES_OF_LAYERS = 3, MODEL_LANES = 1 + LANES_OF_LAYERS };

typedef struct sharded_model {
    slices slices;
    float *values, *gradients; /* `gradients` is NULL if it does not learn */
    lane lanes[MODEL_LANES];   /* a rank that is alone needs none */
    rsp_cpu *cpu;
} sharded_model;

/* Of the lanes. */
int64_t sharded_model_room_bytes(const parameters *all, int64_t ranks, bool learns);

/* Not collective. All values are 0. Free `m`, also after a failure. */
rsp_status sharded_model_init(sharded_model *m, const parameters *all, rsp_group *group, rsp_cpu *cpu,
                              bool learns);
void sharded_model_free(sharded_model *m);

/* Starts to gather a unit that will soon be acquired. */
rsp_status unit_prefetch(sharded_model *m, int64_t index);

/* The view holds until a unit that shares its lane is fetched. Gradients last until unit_release_gradients.
 */
enum { UNIT_VALUES = 1, UNIT_GRADIENTS = 2 };
rsp_status unit_acquire(sharded_model *m, int64_t index, int parts, unit_view *view);

/* Starts to add the unit's gradients, of all ranks in their order, to the slices. */
rsp_status unit_release_gradients(sharded_model *m, int64_t index);

/* Ends all transfers and forgets the whole units. The slices may then be read and changed. */
rsp_status sharded_model_settle(sharded_model *m);

#endif
