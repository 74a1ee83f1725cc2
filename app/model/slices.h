/* How parameters are spread over all ranks: each has an equal slice of every unit, and keeps its slices
 * behind each other in one array. Values, gradients and the optimizer's moments are such arrays. */
#ifndef APP_MODEL_SLICES_H
#define APP_MODEL_SLICES_H

#include <ringspan/collectives.h>
#include <ringspan/limits.h>

#include "base/status.h"
#include "model/parameters.h"

typedef struct slices {
    const parameters *all;
    rsp_group *group;
    int64_t *starts; /* of each unit's slice in the array */
    int64_t count;   /* the array's floats; those between slices stay 0 */
    float *chunk;    /* on rank 0, for tensors that pass through it */
} slices;

enum { SLICES_CHUNK_FLOATS = 1 << 18 };

/* Free `s`, also after a failure. */
rsp_status slices_init(slices *s, const parameters *all, rsp_group *group);
void slices_free(slices *s);

static inline rsp_range slice_of(const slices *s, int64_t unit_index, int rank) {
    int64_t count = s->all->units.items[unit_index].count;
    return (rsp_range){rsp_cut(count, rsp_group_degree(s->group), rank),
                       rsp_cut(count, rsp_group_degree(s->group), rank + 1)};
}

/* Reads or writes some elements of a tensor, which is given by its place in the list. */
typedef rsp_status part_visitor(void *context, int64_t tensor, rsp_range part, float *values);

/* Visits what this rank has of each tensor. */
rsp_status slices_visit(const slices *s, float *array, part_visitor *visit, void *context);

/* Collective. Rank 0 visits every tensor, a chunk at a time and in order: what the ranks have of it, or what
 * they are to get. A visitor's failure is that of all ranks. */
rsp_status slices_collect(const slices *s, float *array, part_visitor *visit, void *context);
rsp_status slices_distribute(const slices *s, float *array, part_visitor *visit, void *context);

#endif
