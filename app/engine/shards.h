/* Declares how the host reads and writes a model's flat arrays, by tensor and a chunk at a time. */
#ifndef APP_ENGINE_SHARDS_H
#define APP_ENGINE_SHARDS_H

#include "engine/sharded_model.h"

/* Reads or writes some elements of a tensor, which is given by its index in the list of parameters. */
typedef rsp_status part_visitor(void *context, int64_t tensor, rsp_range part, float *values);

/* Not collective. Each rank visits its own part of every tensor. */
rsp_status shards_read(const sharded_model *m, float *array, part_visitor *visit, void *context);
rsp_status shards_write(const sharded_model *m, float *array, part_visitor *visit, void *context);

/* Collective. Rank 0 visits every tensor in order, either to read what the ranks hold or to write what they
 * are to get. If the visitor fails, all ranks fail. */
rsp_status shards_gather(const sharded_model *m, float *array, part_visitor *visit, void *context);
rsp_status shards_scatter(const sharded_model *m, float *array, part_visitor *visit, void *context);

#endif
