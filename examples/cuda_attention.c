/* Causal attention over two packed documents on several GPUs, forward and backward, with a thread for each
 * rank.
 *
 *     build/cuda/cuda_attention 4
 *
 * With a GPU for each rank they talk through NCCL; with fewer they share the first. With a process for each
 * rank, only the communicator comes from elsewhere: ncclCommInitRank.
 *
 * With q = 0, a token's output is the mean of the values that it sees, which is easy to check. */
#include <math.h>
#include <ringspan/cuda.h>
#include <stdio.h>
#include <stdlib.h>

enum { FIRST = 301, TOKENS = 1000, HEADS = 2, DIM = 16, ROW = HEADS * DIM, MOST_RANKS = 64 };
enum { Q, K, V, OUT, D_OUT, DQ, DK, DV, TENSORS };

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void check(rsp_status status) {
    if (status != RSP_OK) fail(rsp_last_error());
}

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

/* A bf16 is the upper half of a float. */
typedef union number {
    float value;
    uint32_t bits;
} number;

static float value_of(int token) { return (float)(token % 7); }

/* Counts the rank's wrong outputs. */
static int count_wrong(const rsp_layout *layout, int rank, const uint16_t *out) {
    int64_t count;
    const rsp_run *runs = rsp_layout_runs(layout, rank, &count);
    int wrong = 0;
    for (const rsp_run *run = runs; run < runs + count; run++) {
        for (int token = (int)run->start; token < run->end; token++, out += ROW) {
            int first = token < FIRST ? 0 : FIRST;
            float sum = 0;
            for (int key = first; key <= token; key++) sum += value_of(key);
            wrong += !(fabsf((number){.bits = (uint32_t)*out << 16}.value -
                             sum / (float)(token + 1 - first)) < 0.05F);
        }
    }
    return wrong;
}

static rsp_status run_rank(rsp_group *threads, void *communicators) {
    int rank = rsp_group_rank(threads), degree = rsp_group_degree(threads);
    ncclComm_t communicator = ((ncclComm_t *)communicators)[rank];

    /* Once. */
    cudaStream_t stream;
    rsp_cuda *cuda;
    check_cuda(cudaSetDevice(communicator ? rank : 0));
    check_cuda(cudaStreamCreate(&stream));
    check(communicator ? rsp_cuda_create(stream, communicator, NULL, &cuda)
                       : rsp_cuda_create_on_one_card(stream, threads, NULL, &cuda));

    /* For each batch. */
    const rsp_shape shape = {
        .heads = HEADS, .kv_heads = HEADS, .dim = DIM, .value_dim = DIM, .type = RSP_BF16};
    rsp_mask *mask;
    rsp_layout *layout;
    rsp_plan *plan;
    rsp_cuda_plan *prepared;
    check(rsp_mask_from_documents((int64_t[]){FIRST, TOKENS - FIRST}, 2, NULL, &mask));
    check(rsp_layout_create(RSP_LAYOUT_ZIGZAG, (const rsp_mask *[]){mask}, 1, degree, NULL, NULL, &layout));
    check(rsp_plan_create(mask, layout, rank, &shape, NULL, &plan));
    check(rsp_cuda_prepare(cuda, plan, NULL, &prepared));

    uint16_t whole[TOKENS * ROW], shard[TOKENS * ROW];
    for (int i = 0; i < TOKENS * ROW; i++)
        whole[i] = (uint16_t)((number){.value = value_of(i / ROW)}.bits >> 16);
    check(rsp_shard(layout, rank, whole, ROW * sizeof *whole, shard));
    size_t tokens = (size_t)rsp_layout_tokens(layout, rank), bytes = tokens * ROW * sizeof *shard;
    rsp_tensor t[TENSORS];
    float *lse;
    check_cuda(cudaMallocAsync((void **)&lse, tokens * HEADS * sizeof *lse, stream));
    for (int i = 0; i < TENSORS; i++) {
        t[i] = rsp_token_major(NULL, HEADS, DIM);
        check_cuda(cudaMallocAsync(&t[i].data, bytes, stream));
        check_cuda(i == Q ? cudaMemsetAsync(t[i].data, 0, bytes, stream)
                          : cudaMemcpyAsync(t[i].data, shard, bytes, cudaMemcpyHostToDevice, stream));
    }

    /* For each layer. These only queue work. */
    const rsp_qkv in = {t[Q], t[K], t[V]}, gradients = {t[DQ], t[DK], t[DV]};
    check(rsp_cuda_forward(prepared, &in, t[OUT], lse));
    check(rsp_cuda_backward(prepared, &in, &(rsp_outputs){t[OUT], t[D_OUT], lse, NULL}, &gradients));

    check(rsp_cuda_synchronize(cuda));
    check_cuda(cudaMemcpyAsync(shard, t[OUT].data, bytes, cudaMemcpyDeviceToHost, stream));
    check_cuda(cudaStreamSynchronize(stream));
    int wrong = count_wrong(layout, rank, shard);
    printf("rank %d of %d, %s: %zu tokens, %d wrong\n", rank, degree, communicator ? "by NCCL" : "on one GPU",
           tokens, wrong);
    if (wrong > 0) fail("the outputs are not the means");

    for (int i = 0; i < TENSORS; i++) check_cuda(cudaFreeAsync(t[i].data, stream));
    check_cuda(cudaFreeAsync(lse, stream));
    check(rsp_cuda_plan_destroy(prepared));
    check(rsp_cuda_destroy(cuda));
    rsp_plan_destroy(plan);
    rsp_layout_destroy(layout);
    rsp_mask_destroy(mask);
    check_cuda(cudaStreamDestroy(stream));
    return RSP_OK;
}

int main(int argc, char **argv) {
    int degree = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 2, gpus;
    if (degree < 1 || degree > MOST_RANKS) fail("usage: cuda_attention [RANKS], from 1 to 64");
    check(rsp_cuda_supports(0, NULL, NULL, NULL, NULL));
    check_cuda(cudaGetDeviceCount(&gpus));
    ncclComm_t communicators[MOST_RANKS] = {0};
    if (degree <= gpus && ncclCommInitAll(communicators, degree, NULL) != ncclSuccess)
        fail("ncclCommInitAll failed");
    check(rsp_run_threads(degree, run_rank, communicators));
    for (int rank = 0; rank < degree && communicators[rank]; rank++)
        if (ncclCommDestroy(communicators[rank]) != ncclSuccess) fail("ncclCommDestroy failed");
    return 0;
}
