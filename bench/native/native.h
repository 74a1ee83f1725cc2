/* ringspan's side of the benchmarks. bench/run.py starts it once a round, with inputs as raw files in a
 * folder. It runs once untimed, prints the seconds of each further run on a line, and leaves its results to
 * be checked. */
#ifndef BENCH_NATIVE_H
#define BENCH_NATIVE_H

#include "base/clock.h"
#include "kernel/kernel.h"
#include "options/arguments.h"
#include "os/file.h"

typedef struct request {
    const char *folder;
    int64_t repeats, threads, degree;
    int64_t rows, columns, depth;
    bool transpose_a, transpose_b;
    int64_t heads, kv_heads, dim, documents, window;
    rsp_type type;
    bool forward_only;
} request;

/* Free `*data`, also after a failure. A result that an earlier round stored is kept. */
rsp_status load_array(const request *r, const char *name, int64_t bytes, void **data);
rsp_status store_array(const request *r, const char *name, const void *data, int64_t bytes);

rsp_status time_peak(const request *r);
rsp_status time_product(const request *r);
rsp_status time_attention(const request *r);

#endif
