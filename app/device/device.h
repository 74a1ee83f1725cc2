/* Declares a device: the table of operations through which one rank's decoder, step and checkpoints reach
 * their tensors. The CPU carries an operation out at once, and a GPU queues it. One that returns no status
 * keeps its failure for the next that does. Pointers are to the device's memory, unless a comment says
 * otherwise. */
#ifndef APP_DEVICE_DEVICE_H
#define APP_DEVICE_DEVICE_H

#include <ringspan/attention.h>
#include <ringspan/collectives.h>

#include "device/operands.h"

typedef enum device_kind { DEVICE_CPU, DEVICE_CUDA } device_kind;

/* How a process's ranks lie on its machine's GPUs. */
typedef struct gpu_placement {
    char name[64];
    bool is_here;       /* and not only named, for a dry run */
    int first, count;   /* the GPUs of this process, over which its ranks are spread in order */
    int ranks_each;     /* the most on one */
    int64_t free_bytes; /* the least on one */
} gpu_placement;

typedef struct device_settings {
    device_kind kind;
    int threads;
    const char *isa;
    gpu_placement gpus;
    double timeout;
    bool deterministic;
} device_settings;

/* An all-gather of one unit's weights, or a reduce-scatter of its gradients. */
enum { DEVICE_EXCHANGES = 5 };
typedef struct exchange {
    int number; /* at most one of each is under way */
    bool reduces;
    matrix whole;            /* a row for each rank */
    matrix own;              /* this rank's weights, or the gradients that the sum is added to */
    float *received;         /* for a reduction by transfers, as large as `whole` */
    rsp_transfer *transfers; /* on the host, two for each rank */
} exchange;

/* Attention's inputs and outputs. The gradients exist only if the model trains. */
typedef struct attention_tensors {
    rsp_qkv qkv, gradients;
    rsp_outputs outputs;
} attention_tensors;

enum { DEVICE_PLANS = 2 };

typedef struct device device;
struct device {
    rsp_type type; /* of activations and gathered weights */
    rsp_group *group, *replica_group;

    /* Memory. Only `read` and `finish` have the host wait. */

    rsp_status (*allocate)(device *d, int64_t bytes, void **memory);
    void (*release)(device *d, void *memory);
    void (*clear)(device *d, void *memory, int64_t bytes);
    void (*write)(device *d, void *to, const void *from_host, int64_t bytes);
    rsp_status (*read)(device *d, void *to_host, const void *from, int64_t bytes);
    /* Collective. Waits until all ranks' devices have done their work. */
    rsp_status (*finish)(device *d);
    void (*close)(device *d);

    /* Offloading, which only a GPU has. The host's memory is allocated once, and lasts until `close`. A copy
     * to or from it starts after the work so far, and runs beside later work until that waits for it. */

    rsp_status (*allocate_on_host)(device *d, int64_t bytes, void **memory);
    void (*start_copy)(device *d, void *to, const void *from, int64_t bytes);
    void (*wait_for_copies)(device *d);

    /* FSDP, over `group`. An exchange runs beside later work until it is finished. */

    rsp_status (*start_exchange)(device *d, const exchange *e);
    rsp_status (*finish_exchange)(device *d, const exchange *e);

    /* A row, over `replica_group`. Its plans, of which some may be NULL, and its terms are in use from
     * start_row to end_row, which follows also after a failure. */

    rsp_status (*reserve_attention)(device *d, int64_t bytes);
    rsp_status (*reserve_head)(device *d, int64_t hidden, int64_t vocabulary, int64_t targets);
    rsp_status (*start_row)(device *d, const rsp_plan *const plans[DEVICE_PLANS], const rsp_scores *scores,
                            const rsp_terms *terms);
    void (*end_row)(device *d);
    rsp_status (*attend)(device *d, int plan, const rsp_scores *scores, const attention_tensors *t,
                         bool backward);
    /* As rsp_logprobs_fused. */
    rsp_status (*head)(device *d, const head_work *work, const rsp_fused_loss *loss);
    /* As rsp_loss_gradients and rsp_loss. The ranks' `sums` together grow by the row's metrics. */
    void (*loss_gradients)(device *d, const rsp_objective *objective, const rsp_loss_inputs *inputs,
                           rsp_range terms, float *d_logprobs, float *d_entropy);
    rsp_status (*loss)(device *d, const rsp_objective *objective, const rsp_loss_inputs *inputs,
                       float *d_logprobs, float *d_entropy, rsp_metrics *sums);
    /* Replaces each NaN by the log-prob, or by 0 if that is not finite. */
    void (*fill_missing)(device *d, float *values, const float *logprobs, int64_t count);
    /* Raises `*worst` to the highest term_rating. `samples` is the host's, and counts from `first_sample`. */
    void (*rate_terms)(device *d, uint64_t *worst, const float *logprobs, const float *d_logprobs,
                       const int64_t *samples, int64_t first_sample, int64_t count);

    /* Kernels. Every sum has a fixed order. A residual or an addend may have no data. */

    /* out = addend + a b + bias. The addend may be `out`, and the bias NULL. */
    void (*gemm)(device *d, matrix out, matrix a, matrix b, matrix addend, const void *bias);
    /* Rounds to the type of `out`. Without data in x, it writes zeros. */
    void (*copy)(device *d, matrix out, matrix x);
    void (*add)(device *d, float *to, const float *from, int64_t count);
    void (*add_column_sums)(device *d, float *sums, matrix terms);

    /* out[i] = addend[i] + table[indices[i]], and table[indices[i]] += rows[i] unless the index is `skipped`.
     * The indices are the host's. */
    void (*take_rows)(device *d, matrix out, matrix addend, matrix table, const int64_t *indices);
    void (*add_rows)(device *d, matrix table, matrix rows, const int64_t *indices, int64_t skipped);

    /* out = residual + norm(x) */
    void (*norm_forward)(device *d, matrix out, matrix residual, matrix x, norm_weights n);
    /* Adds to d_x, and leaves in d_out the terms of the weight's gradient. */
    void (*norm_backward)(device *d, matrix d_x, matrix d_out, matrix x, norm_weights n);

    /* The positions are the host's. Angles are taken in double precision, because at position 131,072 a float
     * is a hundredth of a radian coarse. */
    void (*fill_angles)(device *d, matrix angles, const rope_frequencies *rope, const int64_t *positions);
    void (*rotate_forward)(device *d, rotation r);
    void (*rotate_backward)(device *d, rotation r);

    /* For SWIGLU, a row of `up` is a gate and then what it scales. */
    void (*activate_forward)(device *d, activation kind, matrix out, matrix up);
    /* Replaces `up` by its gradient, and d_out by the forward pass's `out`. */
    void (*activate_backward)(device *d, activation kind, matrix d_out, matrix up);

    /* out = residual + dropout(x), where `out` may be x. The same function computes backward. */
    void (*drop)(device *d, matrix out, matrix residual, matrix x, dropout_mask mask);

    void (*sum_squares)(device *d, double *sum, const float *values, int64_t count);
    void (*adamw)(device *d, adamw_arrays arrays, adamw_step step);
};

#endif
