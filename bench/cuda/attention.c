/* Forward plus backward under cuDNN with 1 to 8 ranks on one GPU, beside one unsplit cuDNN call on the same
 * tensors. All ranks share the GPU, so the ratio is what splitting costs: smaller kernels, copies and
 * merges. It says nothing of a network.
 *
 *     bench_cuda [--small]      --small only shows that it runs */
#include <math.h>
#include <ringspan/cuda.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/cuda_failure.h"
#include "base/half.h"
#include "cuda/cudnn/graph.h"
#include "cuda/cudnn/support.h"
#include "cuda/gpu.h"

enum { ROUNDS = 7, MOST_DOCUMENTS = 4096, NOISE_VALUES = 1000003, CHECKED_ROWS = 16 };
static const double TARGET = 0.9;

typedef struct workload {
    rsp_shape shape;
    int64_t tokens;
    int rounds;
    rsp_mask *mask;
    /* The unsplit call. */
    cudaStream_t stream;
    rsp_cudnn_handle *handle;
    const rsp_cudnn_graph *plans[2];
    void *whole[RSP_OPERANDS], *workspace;
    /* One way to split it, and the times of both. */
    rsp_layout *layout;
    rsp_plan_options options;
    double split[ROUNDS], unsplit[ROUNDS];
} workload;

static void check(rsp_status status) {
    if (status != RSP_OK) fprintf(stderr, "%s\n", rsp_last_error()), exit(1);
}

/* The histogram that MagiAttention benchmarks on, with no document above a quarter of the row. */
static int64_t long_tailed(int64_t tokens, int64_t *lengths) {
    static const int64_t ends[] = {0,    10,   50,    100,   200,   500,    1024,  2048,
                                   4096, 8192, 16384, 32768, 65536, 131072, 196608};
    static const int64_t shares[] = {22, 291, 520, 1023, 2819, 2464, 1565, 734, 305, 129, 85, 14, 17, 14};
    int64_t count = 0;
    for (int64_t left = tokens; left > 0; left -= lengths[count++]) {
        int64_t bin = 0, draw = (int64_t)(rsp_hash(1, (uint64_t)count) % 10002);
        while (draw >= shares[bin]) draw -= shares[bin++];
        int64_t length =
            ends[bin] + 1 + (int64_t)(rsp_hash(2, (uint64_t)count) % (uint64_t)(ends[bin + 1] - ends[bin]));
        lengths[count] = rsp_min(rsp_min(length, tokens / 4), left);
    }
    return count;
}

static int64_t heads_of(const workload *w, int tensor) {
    return rsp_has_keys(tensor) ? w->shape.kv_heads : w->shape.heads;
}

static int64_t row_bytes(const workload *w, int tensor) {
    return heads_of(w, tensor) * (tensor == RSP_CUDNN_LSE ? 4 : 2 * w->shape.dim);
}

static void copy(void *to, const void *from, int64_t bytes, cudaStream_t stream) {
    check(RSP_CUDA(cudaMemcpyAsync, to, from, (size_t)bytes, cudaMemcpyDefault, stream));
}

static void fill_whole(workload *w) {
    static uint16_t noise[NOISE_VALUES];
    for (int tensor = 0; tensor < RSP_CUDNN_TENSORS; tensor++) {
        for (int i = 0; i < NOISE_VALUES; i++)
            noise[i] = rsp_to_bf16((float)(rsp_hash(rsp_hash(0, tensor), i) % 3465) / 1000 - 1.732F);
        int64_t bytes = w->tokens * row_bytes(w, tensor);
        check(RSP_CUDA(cudaMallocAsync, &w->whole[tensor], (size_t)bytes, w->stream));
        for (int64_t at = 0; at < bytes; at += sizeof noise)
            copy((char *)w->whole[tensor] + at, noise, rsp_min(sizeof noise, bytes - at), w->stream);
    }
}

static void *upload(const workload *w, const void *data, int64_t bytes) {
    void *on_gpu;
    check(RSP_CUDA(cudaMallocAsync, &on_gpu, (size_t)bytes, w->stream));
    copy(on_gpu, data, bytes, w->stream);
    return on_gpu;
}

/* cuDNN at its best: the true sizes and no buckets, no staging, no merging, and 16-bit results. */
static void build_unsplit(workload *w, const int64_t *lengths, int64_t count, int capability) {
    const rsp_shape *s = &w->shape;
    rsp_cudnn_shape shape = {count,
                             w->tokens,
                             w->tokens,
                             0,
                             s->heads,
                             s->kv_heads,
                             s->dim,
                             s->dim,
                             .left = -1,
                             .causal = true,
                             .type = s->type,
                             .packing = count > 1 ? RSP_RAGGED : RSP_WHOLE,
                             .scale = (float)(1 / sqrt((double)s->dim))};
    int32_t narrow[MOST_DOCUMENTS];
    int64_t offsets[MOST_DOCUMENTS + 1] = {0}, bytes[2];
    for (int64_t i = 0; i < count; i++)
        narrow[i] = (int32_t)lengths[i], shape.longest = rsp_max(shape.longest, lengths[i]);
    for (int i = RSP_QUERY_LENGTHS; i <= RSP_KEY_LENGTHS; i++) w->whole[i] = upload(w, narrow, 4 * count);
    for (int tensor = 0; tensor < RSP_FORWARD_TENSORS; tensor++) {
        for (int64_t i = 0; i < count; i++)
            offsets[i + 1] = offsets[i] + lengths[i] * rsp_extent_of(&shape, tensor).strides[2];
        w->whole[RSP_OFFSETS + tensor] = upload(w, offsets, 8 * (count + 1));
    }
    check(rsp_cudnn_handle_create(w->stream, capability, &w->handle));
    for (int i = 0; i < 2; i++, shape.backward = true)
        check(rsp_cudnn_graph_build(w->handle, &shape, &w->plans[i], &bytes[i]));
    check(RSP_CUDA(cudaMallocAsync, &w->workspace, (size_t)rsp_max(bytes[0], bytes[1]) + 1, w->stream));
}

static double time_unsplit(const workload *w) {
    double start = rsp_seconds();
    for (int i = 0; i < 2; i++) check(rsp_cudnn_graph_run(w->handle, w->plans[i], w->whole, w->workspace));
    check(RSP_CUDA(cudaStreamSynchronize, w->stream));
    return rsp_seconds() - start;
}

/* On the first rows of each of the rank's runs. */
static void compare(const workload *w, int rank, int tensor, const char *shard, cudaStream_t stream) {
    static _Thread_local uint16_t got[CHECKED_ROWS * 32 * 128], want[CHECKED_ROWS * 32 * 128];
    int64_t count, row = row_bytes(w, tensor);
    const rsp_run *runs = rsp_layout_runs(w->layout, rank, &count);
    double error = 0, size = 0;
    for (const rsp_run *run = runs; run < runs + count; shard += (run->end - run->start) * row, run++) {
        int64_t bytes = rsp_min(CHECKED_ROWS, run->end - run->start) * row;
        copy(got, shard, bytes, stream),
            copy(want, (char *)w->whole[tensor] + run->start * row, bytes, stream);
        check(RSP_CUDA(cudaStreamSynchronize, stream));
        for (int64_t i = 0; i < bytes / 2; i++)
            error += pow((double)rsp_from_bf16(got[i]) - rsp_from_bf16(want[i]), 2),
                size += pow(rsp_from_bf16(want[i]), 2);
    }
    if (!(error <= 4e-4 * size))
        check(RSP_FAIL(RSP_INVALID, "rank %d's tensor %d is off by %g", rank, tensor, sqrt(error / size)));
}

static bool is_result(int tensor) { return tensor == RSP_CUDNN_OUT || tensor >= RSP_CUDNN_DQ; }

static rsp_tensor shard_of(const workload *w, int rank, int tensor, cudaStream_t stream) {
    int64_t count, row = row_bytes(w, tensor), at = 0;
    const rsp_run *runs = rsp_layout_runs(w->layout, rank, &count);
    void *data;
    check(RSP_CUDA(cudaMallocAsync, &data, (size_t)(rsp_layout_tokens(w->layout, rank) * row), stream));
    for (const rsp_run *run = runs; run < runs + count && !is_result(tensor);
         at += run->end - run->start, run++)
        copy((char *)data + at * row, (char *)w->whole[tensor] + run->start * row,
             (run->end - run->start) * row, stream);
    return rsp_token_major(data, heads_of(w, tensor), w->shape.dim);
}

/* The first round is checked and not timed. Rank 0 runs the unsplit call while the others wait. */
static rsp_status run_rank(rsp_group *threads, void *context) {
    workload *w = context;
    int rank = rsp_group_rank(threads);
    cudaStream_t stream;
    rsp_plan *plan;
    rsp_cuda *cuda;
    rsp_cuda_plan *prepared;
    check(RSP_CUDA(cudaStreamCreate, &stream));
    check(rsp_plan_create(w->mask, w->layout, rank, &w->shape, &w->options, &plan));
    rsp_cuda_options options = RSP_CUDA_DEFAULTS;
    options.backend = "cudnn";
    check(rsp_cuda_create_on_one_card(stream, threads, &options, &cuda));
    check(rsp_cuda_prepare(cuda, plan, NULL, &prepared));
    rsp_tensor t[RSP_CUDNN_TENSORS];
    for (int i = 0; i < RSP_CUDNN_TENSORS; i++) t[i] = shard_of(w, rank, i, stream);
    const rsp_qkv in = {t[RSP_CUDNN_Q], t[RSP_CUDNN_K], t[RSP_CUDNN_V]},
                  gradients = {t[RSP_CUDNN_DQ], t[RSP_CUDNN_DK], t[RSP_CUDNN_DV]};
    const rsp_outputs outputs = {t[RSP_CUDNN_OUT], t[RSP_CUDNN_D_OUT], t[RSP_CUDNN_LSE].data, NULL};
    for (int round = -1; round < w->rounds; round++) {
        double unsplit = rank == 0 ? time_unsplit(w) : 0;
        check(rsp_group_agree(threads, RSP_OK));
        double start = rsp_seconds();
        check(rsp_cuda_forward(prepared, &in, outputs.out, t[RSP_CUDNN_LSE].data));
        check(rsp_cuda_backward(prepared, &in, &outputs, &gradients));
        check(rsp_group_agree(threads, RSP_CUDA(cudaStreamSynchronize, stream)));
        if (rank == 0 && round >= 0) w->split[round] = rsp_seconds() - start, w->unsplit[round] = unsplit;
        for (int i = 0; i < RSP_CUDNN_TENSORS && round < 0; i++)
            if (is_result(i)) compare(w, rank, i, t[i].data, stream);
        check(rsp_cuda_synchronize(cuda));
    }
    for (int i = 0; i < RSP_CUDNN_TENSORS; i++) check(RSP_CUDA(cudaFreeAsync, t[i].data, stream));
    check(rsp_cuda_plan_destroy(prepared));
    check(rsp_cuda_destroy(cuda));
    rsp_plan_destroy(plan);
    return RSP_CUDA(cudaStreamDestroy, stream);
}

static int compare_times(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times, int count) {
    qsort(times, (size_t)count, sizeof *times, compare_times);
    return times[count / 2];
}

static void time_split(workload *w, const char *name, int degree, rsp_strategy strategy) {
    w->options = (rsp_plan_options)RSP_PLAN_DEFAULTS, w->options.strategy = strategy;
    check(rsp_layout_create(RSP_LAYOUT_AUTO, (const rsp_mask *[]){w->mask}, 1, degree, &w->shape, &w->options,
                            &w->layout));
    check(rsp_run_threads(degree, run_rank, w));
    double split = median(w->split, w->rounds), unsplit = median(w->unsplit, w->rounds);
    printf("| %s, %" PRId64 " tokens | %d | %s | %.2f ms | %.2f ms | %.2f%s |\n", name, w->tokens, degree,
           strategy == RSP_STRATEGY_RING ? "ring" : "alltoall", 1e3 * split, 1e3 * unsplit, unsplit / split,
           unsplit / split < TARGET ? " **missed**" : "");
    fflush(stdout);
    rsp_layout_destroy(w->layout);
}

static void time_workload(workload w, bool documents, int most_ranks, int capability) {
    const char *name = documents ? "Long-tailed documents" : "Causal";
    if (documents && !rsp_takes_ragged(capability)) {
        printf("| %s, %" PRId64 " tokens | | | | no ragged call on this GPU | |\n", name, w.tokens);
        return;
    }
    int64_t lengths[MOST_DOCUMENTS] = {w.tokens}, count = documents ? long_tailed(w.tokens, lengths) : 1;
    check(rsp_mask_from_documents(lengths, count, NULL, &w.mask));
    check(RSP_CUDA(cudaStreamCreate, &w.stream));
    build_unsplit(&w, lengths, count, capability);
    fill_whole(&w);
    check(RSP_CUDA(cudaStreamSynchronize, w.stream));
    for (int degree = 1; degree <= most_ranks; degree *= 2) {
        time_split(&w, name, degree, RSP_STRATEGY_RING);
        if (degree > 1) time_split(&w, name, degree, RSP_STRATEGY_ALLTOALL);
    }
    for (int i = 0; i < RSP_OPERANDS; i++) check(RSP_CUDA(cudaFreeAsync, w.whole[i], w.stream));
    check(RSP_CUDA(cudaFreeAsync, w.workspace, w.stream));
    check(rsp_cudnn_handle_destroy(w.handle));
    check(RSP_CUDA(cudaStreamDestroy, w.stream));
    rsp_mask_destroy(w.mask);
}

int main(int argc, char **argv) {
    bool small = argc == 2 && strcmp(argv[1], "--small") == 0;
    if (argc > 1 && !small) return fprintf(stderr, "usage: bench_cuda [--small]\n"), 2;
    rsp_gpu gpu;
    check(rsp_cuda_supports(0, NULL, NULL, NULL, NULL));
    check(rsp_gpu_describe(0, &gpu));
    int capability = gpu.capability;
    printf("One GPU of sm_%d. The target is %g.\n\n| Work | Ranks | Strategy | ringspan | Unsplit cuDNN | "
           "Share of its speed |\n|---|---|---|---|---|---|\n",
           capability, TARGET);
    const workload llama = {{32, 8, 128, 128, RSP_BF16}, .rounds = ROUNDS},
                   tiny = {{2, 1, 16, 16, RSP_BF16}, .rounds = 1};
    for (int i = 0; i < (small ? 2 : 4); i++) {
        workload w = small ? tiny : llama;
        w.tokens = small ? 1024 : i < 2 ? 32768 : 131072;
        time_workload(w, i % 2, small ? 2 : 8, capability);
    }
    return 0;
}
