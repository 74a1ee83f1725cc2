/* Drawn problems over MPI: on all ranks, and then on the even and the odd ranks at once, with other data in
 * each. It is built with a small limit on a message's count, so that most messages take the path of large
 * ones. */
#include <ringspan/mpi.h>
#include <stdio.h>
#include <string.h>

#include "support/numbers.h"
#include "support/solve.h"

static bool is_right(rsp_group *group, uint64_t seed) {
    problem p = problem_draw(seed);
    p.degree = rsp_group_degree(group);
    p.plan.ulysses_degree %= p.degree + 1;
    problem_fill(&p);
    answer want = reference_answer(&p), got = answer_for(&p);
    rsp_status status = solve_on(group, NULL, &p, &got);
    if (status != RSP_OK) fprintf(stderr, "%s\n", rsp_last_error());
    bool right = status == RSP_OK && answers_agree(&p, &got, &want, usual_tolerance(p.shape.type));
    answer_free(&want), answer_free(&got), problem_free(&p);
    return right;
}

static bool disagreement_is_named(rsp_group *group) {
    int degree = rsp_group_degree(group);
    problem p = rsp_group_rank(group) == 0 ? PROBLEM(degree, 3, 5) : PROBLEM(degree, 4, 4);
    problem_fill(&p);
    answer got = answer_for(&p);
    bool named = solve_on(group, NULL, &p, &got) == RSP_MISMATCH && strstr(rsp_last_error(), "lengths");
    answer_free(&got), problem_free(&p);
    return named;
}

int main(int argc, char **argv) {
    int provided, rank, failed = 0, count = full_sweep() ? 200 : 25;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    rsp_group *all, *subgroup;
    if (rsp_group_from_mpi(MPI_COMM_WORLD, &all) != RSP_OK || rsp_group_from_mpi(half, &subgroup) != RSP_OK)
        return 1;

    failed += !disagreement_is_named(all);
    for (int seed = 0; seed < count; seed++) {
        failed += !is_right(all, 1000 + (uint64_t)seed);
        failed += !is_right(subgroup, 2000 + 2 * (uint64_t)seed + (uint64_t)rank % 2);
    }
    MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("%d passed, %d failed\n", 2 * count + 1 - failed, failed);
    rsp_group_destroy(subgroup);
    rsp_group_destroy(all);
    MPI_Comm_free(&half);
    MPI_Finalize();
    return failed > 0;
}
