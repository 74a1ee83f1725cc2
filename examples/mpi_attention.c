/* Causal attention over two packed documents, split over the ranks of a communicator that the caller owns.
 *
 *     mpirun -n 3 build/mpi_attention
 *
 * With q = 0 and v[j] = j, a token's output is the mean of the indices that it sees, which is easy to check.
 */
#include <math.h>
#include <ringspan/mpi.h>
#include <ringspan/ringspan.h>
#include <stdio.h>
#include <stdlib.h>

enum { FIRST = 301, TOKENS = 1000 };

static rsp_group *group;

static void check(rsp_status status) {
    if (status == RSP_OK) return;
    if (group) rsp_group_abort(group, status); /* prints the error, and ends all ranks */
    fprintf(stderr, "%s\n", rsp_last_error());
    exit(EXIT_FAILURE);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    check(rsp_group_from_mpi(MPI_COMM_WORLD, &group));
    int rank = rsp_group_rank(group), degree = rsp_group_degree(group);

    const int64_t lengths[] = {FIRST, TOKENS - FIRST};
    const rsp_shape shape = {.heads = 1, .kv_heads = 1, .dim = 1, .value_dim = 1, .type = RSP_F32};
    rsp_mask *mask;
    rsp_layout *layout;
    rsp_plan *plan;
    rsp_attention *attention;
    check(rsp_mask_from_documents(lengths, 2, NULL, &mask));
    check(rsp_layout_create(RSP_LAYOUT_ZIGZAG, (const rsp_mask *[]){mask}, 1, degree, NULL, NULL, &layout));
    check(rsp_plan_create(mask, layout, rank, &shape, NULL, &plan));
    check(rsp_attention_create(group, NULL, &attention));

    static float whole[TOKENS], q[TOKENS], k[TOKENS], v[TOKENS], out[TOKENS], lse[TOKENS];
    for (int token = 0; token < TOKENS; token++) whole[token] = (float)token;
    check(rsp_shard(layout, rank, whole, sizeof(float), v));
    rsp_qkv in = {rsp_token_major(q, 1, 1), rsp_token_major(k, 1, 1), rsp_token_major(v, 1, 1)};
    check(rsp_attention_forward(attention, plan, NULL, &in, rsp_token_major(out, 1, 1), lse));
    check(rsp_unshard(group, layout, out, sizeof(float), whole));

    int wrong = 0;
    for (int token = 0; token < TOKENS; token++)
        wrong += !(fabs(whole[token] - (token + (token < FIRST ? 0 : FIRST)) / 2.0) < 1e-3);
    if (rank == 0) printf("%d tokens on %d ranks: %d wrong\n", TOKENS, degree, wrong);

    rsp_attention_destroy(attention);
    rsp_plan_destroy(plan);
    rsp_layout_destroy(layout);
    rsp_mask_destroy(mask);
    rsp_group_destroy(group);
    MPI_Finalize();
    return wrong > 0;
}
