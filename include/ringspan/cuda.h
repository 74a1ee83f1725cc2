/* Attention on NVIDIA GPUs, in the optional library ringspan_cuda: ringspan's kernels or cuDNN's, with NCCL
 * between the ranks. Masks, layouts and plans are the usual ones. Tensors lie on the GPU, in bf16 or fp16,
 * and so do the arrays that rsp_scores points to.
 *
 * One thread at a time may use an rsp_cuda and its plans. All ranks make the same calls in the same order. */
#ifndef RINGSPAN_CUDA_H
#define RINGSPAN_CUDA_H

#include <cuda_runtime_api.h>
#include <nccl.h>
#include <ringspan/attention.h>
#include <ringspan/objective.h>

RSP_BEGIN_DECLARATIONS

/* RSP_OK if a GPU can do all of this, and otherwise RSP_UNSUPPORTED with a text that names what it cannot.
 * `capability` is 90 for sm_90 and needs no GPU, or is 0 for the current GPU's. An argument that is NULL is
 * not checked. */
RSP_API rsp_status rsp_cuda_supports(int capability, const rsp_mask *mask, const rsp_shape *shape,
                                     const rsp_plan_options *options, const rsp_scores *scores);

/* A rank's second stream, kernels and working memory. */
typedef struct rsp_cuda rsp_cuda;

/* Start from RSP_CUDA_DEFAULTS. */
typedef struct rsp_cuda_options {
    size_t size;
    /* The most seconds that creating, preparing or synchronizing waits for the GPU or for NCCL; 0 for no
     * limit. */
    double timeout;
    /* "cuda" for ringspan's kernels, or "cudnn". With "auto" or NULL, cuDNN serves what it can. */
    const char *backend;
    /* The multiprocessors that Hopper's kernels leave to NCCL while transfers are under way. */
    int reserved_sms;
    bool deterministic; /* backward gives the same bits each time, which cuDNN's does not */
    /* NULL, or the communicator's ranks as threads or over MPI. They then compare their inputs there, which
     * does not wait for the GPU as NCCL does. It must outlive the result. */
    rsp_group *hosts;
} rsp_cuda_options;

#define RSP_CUDA_DEFAULTS \
    { sizeof(rsp_cuda_options), 600, NULL, 8, false, NULL }

/* Collective. Kernels will run on `stream`, and transfers on a second stream over `communicator`, which is
 * NULL for a rank that is alone on the current GPU. Both must outlive the result. `options` may be NULL. */
RSP_API rsp_status rsp_cuda_create(cudaStream_t stream, ncclComm_t communicator,
                                   const rsp_cuda_options *options, rsp_cuda **cuda);

/* The same for the ranks of rsp_run_threads, which may share GPUs: NCCL refuses that. Each is on its thread's
 * current GPU, and transfers are copies. The threads meet at each exchange, but none waits for the GPU. */
RSP_API rsp_status rsp_cuda_create_on_one_card(cudaStream_t stream, rsp_group *threads,
                                               const rsp_cuda_options *options, rsp_cuda **cuda);

/* Waits for the rank's work. Destroy its plans first, and after RSP_TRANSPORT also call ncclCommAbort first.
 */
RSP_API rsp_status rsp_cuda_destroy(rsp_cuda *cuda);

/* Allocates attention's working memory now, for plans with up to so many `buffer_bytes`. */
RSP_API rsp_status rsp_cuda_reserve(rsp_cuda *cuda, int64_t bytes);

/* For rsp_start_send and rsp_start_receive of the GPU's memory. rsp_poll starts them together, after all that
 * is on the stream by then, and rsp_wait has the stream wait, not the host. It is no group for other calls.
 */
RSP_API rsp_group *rsp_cuda_transfers(rsp_cuda *cuda);

/* A plan with its tables on the GPU and its kernels built. It serves every layer with that mask and shape. */
typedef struct rsp_cuda_plan rsp_cuda_plan;

/* Collective, and waits for the other ranks: so that no layer has to. It compares the ranks'
 * inputs, allocates, builds work lists or cuDNN's kernels, and checks each new kind of kernel against
 * the CPU's. If it fails, it does so on every rank. `plan` must outlive the result, and `scores` may be NULL.
 */
RSP_API rsp_status rsp_cuda_prepare(rsp_cuda *cuda, const rsp_plan *plan, const rsp_scores *scores,
                                    rsp_cuda_plan **prepared);
RSP_API rsp_status rsp_cuda_plan_destroy(rsp_cuda_plan *prepared);

/* As rsp_attention_forward and rsp_attention_backward, but they only queue work: they neither wait nor
 * allocate on the GPU, unless a call needs kernels or aligned copies that `prepare` could not know of.
 *
 * So ranks cannot compare their arguments here. A rank whose tensors are wrong, or whose kernel fails,
 * returns the error and sends NaN in place of its data. It must go on making the same calls as the others,
 * and those do the same, until all ranks get that error from rsp_cuda_synchronize or rsp_cuda_prepare. */
RSP_API rsp_status rsp_cuda_forward(const rsp_cuda_plan *prepared, const rsp_qkv *in, rsp_tensor out,
                                    float *lse);
RSP_API rsp_status rsp_cuda_backward(const rsp_cuda_plan *prepared, const rsp_qkv *in,
                                     const rsp_outputs *outputs, const rsp_qkv *gradients);

/* The same with a layer's own scores, such as its sinks and its dropout seed; NULL takes those of `prepare`.
 * `d_sinks` is as in rsp_attention_backward, and lies on the GPU. */
RSP_API rsp_status rsp_cuda_forward_with(const rsp_cuda_plan *prepared, const rsp_scores *scores,
                                         const rsp_qkv *in, rsp_tensor out, float *lse);
RSP_API rsp_status rsp_cuda_backward_with(const rsp_cuda_plan *prepared, const rsp_scores *scores,
                                          const rsp_qkv *in, const rsp_outputs *outputs,
                                          const rsp_qkv *gradients, float *d_sinks);

/* Collective. Waits for the stream while it watches for NCCL's asynchronous errors. Then it fails on every
 * rank if a call has failed on any, or if the ranks have made different calls. */
RSP_API rsp_status rsp_cuda_synchronize(rsp_cuda *cuda);

/* Terms with their tables on the GPU. Not collective. `terms` must outlive the result. */
typedef struct rsp_cuda_terms rsp_cuda_terms;
RSP_API rsp_status rsp_cuda_terms_prepare(rsp_cuda *cuda, const rsp_terms *terms, rsp_cuda_terms **prepared);
RSP_API rsp_status rsp_cuda_terms_destroy(rsp_cuda_terms *prepared);

/* As rsp_loss and rsp_loss_gradients, for arrays on the GPU. They only queue work, so they neither compare
 * the ranks' arguments nor refuse a value that is not finite. This rank's share of each metric is added to
 * `sums`, which lies on the GPU too. Only GSPO is collective. */
RSP_API rsp_status rsp_cuda_loss(const rsp_cuda_terms *terms, const rsp_objective *objective,
                                 const rsp_loss_inputs *inputs, float *d_logprobs, float *d_entropy,
                                 rsp_metrics *sums);
RSP_API rsp_status rsp_cuda_loss_gradients(const rsp_cuda_terms *terms, const rsp_objective *objective,
                                           const rsp_loss_inputs *inputs, int64_t start, int64_t end,
                                           float *d_logprobs, float *d_entropy);

RSP_END_DECLARATIONS
#endif
