/* Declares the model's state, sharded as in FSDP. Each rank owns an equal part of every unit, and keeps its
 * parts in one flat array each for values, gradients and moments. A unit is all-gathered just before its use,
 * and its gradients are reduce-scattered just after, both overlapped with computing. All calls are
 * collective. */
#ifndef APP_ENGINE_SHARDED_MODEL_H
#define APP_ENGINE_SHARDED_MODEL_H

#include <ringspan/collectives.h>

#include "engine/kernels.h"
#include "model/parameters.h"

/* A gathered unit's tensors, with NULL for those that it lacks. Backward adds to the gradients. */
typedef struct unit_view {
    const float *value[SLOTS];
    float *gradient[SLOTS];
} unit_view;

/* A buffer for one gathered unit. During the reduce-scatter, `values` receives the other ranks' gradients. */
typedef struct unit_buffer {
    int64_t unit;
    enum { BUFFER_EMPTY, BUFFER_GATHERING, BUFFER_GATHERED, BUFFER_REDUCING } state;
    bool has_gradients;
    float *values, *gradients;
    rsp_transfer *transfers;
} unit_buffer;

/* One buffer is for the embeddings and the head. Layers rotate through the others: one is in use, the next is
 * being gathered, and the previous one's gradients are being reduced. */
enum { LAYER_BUFFERS = 3, UNIT_BUFFERS = 1 + LAYER_BUFFERS };

typedef struct sharded_model {
    const parameters *all;
    rsp_group *group;
    int64_t *starts;                   /* of each unit's shard in a flat array */
    int64_t count;                     /* the floats of such an array; those between shards stay 0 */
    float *chunk;                      /* on rank 0, for tensors that pass through it */
    float *values, *gradients;         /* `gradients` is NULL if the model does not train */
    unit_buffer buffers[UNIT_BUFFERS]; /* a single rank needs none */
    rsp_cpu *cpu;
} sharded_model;

/* The size of all unit buffers together. */
int64_t sharded_model_buffer_bytes(const parameters *all, int64_t ranks, bool trains);

/* Not collective. All values are 0. Free `m`, also after a failure. */
rsp_status sharded_model_init(sharded_model *m, const parameters *all, rsp_group *group, rsp_cpu *cpu,
                              bool trains);
void sharded_model_free(sharded_model *m);

/* Starts to gather a unit that will soon be acquired. */
rsp_status unit_prefetch(sharded_model *m, int64_t index);

/* The view is valid until another unit is fetched into its buffer. Gradients last until
 * unit_reduce_gradients. */
enum { UNIT_VALUES = 1, UNIT_GRADIENTS = 2 };
rsp_status unit_acquire(sharded_model *m, int64_t index, int parts, unit_view *view);

/* Starts a reduce-scatter: all ranks' gradients of the unit are added to the shards, in rank order. */
rsp_status unit_reduce_gradients(sharded_model *m, int64_t index);

/* Waits for all transfers and drops the gathered units. The shards may then be read and changed. */
rsp_status sharded_model_wait(sharded_model *m);

/* Reads or writes some elements of a tensor, which is given by its index in the list of parameters. */
typedef rsp_status part_visitor(void *context, int64_t tensor, rsp_range part, float *values);

/* Visits this rank's part of each tensor in a flat array. Not collective. */
rsp_status shards_visit(const sharded_model *m, float *array, part_visitor *visit, void *context);

/* Rank 0 visits every tensor in order, a chunk at a time, either to read what the ranks hold or to write what
 * they are to get. If the visitor fails, all ranks fail. */
enum { ROOT_CHUNK_FLOATS = 1 << 18 };
rsp_status shards_gather(const sharded_model *m, float *array, part_visitor *visit, void *context);
rsp_status shards_scatter(const sharded_model *m, float *array, part_visitor *visit, void *context);

#endif
