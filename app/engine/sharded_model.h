/* Declares the model's state, sharded as in FSDP. Each rank owns an equal part of every unit, and keeps its
 * parts in one flat array each for values, gradients and moments, in fp32 on its device. A unit is
 * all-gathered just before its use, and its gradients are reduce-scattered just after, both overlapped with
 * computing. All calls are collective. */
#ifndef APP_ENGINE_SHARDED_MODEL_H
#define APP_ENGINE_SHARDED_MODEL_H

#include "device/device.h"
#include "model/parameters.h"

/* A gathered unit's tensors, with NULL for those that it lacks. Backward adds to the gradients. */
typedef struct unit_view {
    const void *value[SLOTS]; /* in the device's type, but a norm's in fp32 */
    float *gradient[SLOTS];
} unit_view;

/* A buffer for one gathered unit. In a reduce-scatter by transfers, `values` receives the other ranks'
 * gradients. */
typedef struct unit_buffer {
    int64_t unit;
    enum { BUFFER_EMPTY, BUFFER_GATHERING, BUFFER_GATHERED, BUFFER_REDUCING } state;
    bool has_gradients;
    void *values;
    float *gradients;
    rsp_transfer *transfers;
} unit_buffer;

/* One buffer is for the embeddings and the head, and one for the norms. Layers rotate through the others: one
 * is in use, the next is being gathered, and the previous one's gradients are being reduced. */
enum { LAYER_BUFFERS = 3, UNIT_BUFFERS = 2 + LAYER_BUFFERS };

enum { HOST_CHUNK_FLOATS = 1 << 18 };

typedef struct sharded_model {
    const parameters *all;
    device *device;
    rsp_group *group;                  /* the device's */
    int64_t *starts;                   /* of each unit's shard in a flat array */
    int64_t count;                     /* the floats of such an array; those of padding stay 0 */
    float *chunk;                      /* on the host, for tensors that are read or written */
    float *values, *gradients;         /* `gradients` is NULL if the model does not train */
    matrix rounded;                    /* the values in the device's type; in fp32 they are the same array */
    unit_buffer buffers[UNIT_BUFFERS]; /* a single rank needs none */
} sharded_model;

/* The size of all unit buffers together. */
int64_t sharded_model_buffer_bytes(const parameters *all, const device_settings *on, int64_t ranks,
                                   bool trains);

/* Not collective. All values are 0. Free `m`, also after a failure. */
rsp_status sharded_model_init(sharded_model *m, const parameters *all, const device_settings *settings,
                              device *d, bool trains);
void sharded_model_free(sharded_model *m);

/* Allocates another flat array of zeros. */
rsp_status sharded_model_new_array(const sharded_model *m, float **array);

static inline matrix sharded_model_flat(const sharded_model *m, float *array) {
    return matrix_of(array, RSP_F32, 1, m->count);
}

/* The elements of a unit that each of so many ranks has room for. The last ranks may have padding. */
static inline int64_t unit_shard_size(const unit *u, int64_t ranks) {
    return rsp_round_up(rsp_divide_up(u->count, ranks), RSP_CACHE_LINE / sizeof(float));
}

/* Starts to gather a unit that will soon be acquired. */
rsp_status unit_prefetch(sharded_model *m, int64_t index);

/* It includes the unit's norms. The view is valid until another unit is fetched into its buffer. Gradients
 * last until unit_reduce_gradients. */
enum { UNIT_VALUES = 1, UNIT_GRADIENTS = 2 };
rsp_status unit_acquire(sharded_model *m, int64_t index, int parts, unit_view *view);

/* Starts a reduce-scatter: all ranks' gradients of the unit are added to the shards. */
rsp_status unit_reduce_gradients(sharded_model *m, int64_t index);

/* Waits for all transfers and drops the gathered units. The shards may then be read and changed. */
rsp_status sharded_model_wait(sharded_model *m);

#endif
