/* Attention on shards, with the result of the unsplit computation.
 *
 * The calls that take a plan are collective: every rank makes them, also one that holds no token. They start
 * by comparing the ranks' inputs. If those differ, or one rank's are wrong, every rank gets the same error,
 * nothing is written, and the group stays usable. The same inputs give the same bits with any number of
 * threads. */
#ifndef RINGSPAN_ATTENTION_H
#define RINGSPAN_ATTENTION_H

#include <ringspan/cpu.h>
#include <ringspan/group.h>
#include <ringspan/plan.h>
#include <ringspan/tensor.h>

RSP_BEGIN_DECLARATIONS

/* A rank's threads and working memory. It serves any number of plans, and keeps nothing between calls. */
typedef struct rsp_attention rsp_attention;

/* Start from RSP_ATTENTION_DEFAULTS. */
typedef struct rsp_attention_options {
    size_t size;
    int threads;
    const char *isa; /* as for rsp_cpu_create */
} rsp_attention_options;

#define RSP_ATTENTION_DEFAULTS \
    { sizeof(rsp_attention_options), 1, NULL }

/* Collective. `group` must outlive it, and is NULL for a rank that is alone. `options` may be NULL. */
RSP_API rsp_status rsp_attention_create(rsp_group *group, const rsp_attention_options *options,
                                        rsp_attention **attention);
RSP_API void rsp_attention_destroy(rsp_attention *attention);

/* Its threads, which it keeps. Transfers on its group move on while they run a GEMM. */
RSP_API rsp_cpu *rsp_attention_cpu(const rsp_attention *attention);

/* Allocates working memory now that the calls would allocate as they need it. See rsp_workspace_bound. */
RSP_API rsp_status rsp_attention_reserve(rsp_attention *attention, int64_t bytes);

/* This rank's tokens in the layout's order, in the plan's shape and type. */
typedef struct rsp_qkv {
    rsp_tensor q, k, v;
} rsp_qkv;

/* Attends this rank's queries to every key that the plan's mask lets them see. `lse` gets the log-sum-exp
 * as [tokens, heads]. A query that sees no key gets output 0 and, without sinks, log-sum-exp -inf.
 * `scores` may be NULL. No result may overlap an input or another result. */
RSP_API rsp_status rsp_attention_forward(rsp_attention *attention, const rsp_plan *plan,
                                         const rsp_scores *scores, const rsp_qkv *in, rsp_tensor out,
                                         float *lse);

/* What the forward pass gave, and the loss's gradients by it. `d_lse` may be NULL. */
typedef struct rsp_outputs {
    rsp_tensor out, d_out;
    const float *lse, *d_lse;
} rsp_outputs;

/* Writes the whole gradients of this rank's q, k and v. With sinks, `d_sinks` ([heads], may be NULL) gets
 * this rank's share of theirs: sum it over the ranks like any parameter's gradient. */
RSP_API rsp_status rsp_attention_backward(rsp_attention *attention, const rsp_plan *plan,
                                          const rsp_scores *scores, const rsp_qkv *in,
                                          const rsp_outputs *outputs, const rsp_qkv *gradients,
                                          float *d_sinks);

/* Collective: the inverse of rsp_shard. Every rank gets the whole array. */
RSP_API rsp_status rsp_unshard(rsp_group *group, const rsp_layout *layout, const void *shard,
                               int64_t token_bytes, void *whole);

RSP_END_DECLARATIONS
#endif
