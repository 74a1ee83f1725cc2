/* The back end beside float64 on real cards: by NCCL where there is one for each rank, and else on one card.
 *
 *     test_on_gpu cases       the table of cases
 *     test_on_gpu COUNT       so many drawn problems */
#include <stdio.h>

#include "cards.h"
#include "support/cases.h"
#include "support/unit.h"

static int cards;

static carrier carrier_for(const problem *p) { return p->degree <= cards ? BY_NCCL : ONE_CARD; }

static rsp_status solve_here(const problem *p, answer *got) {
    return solve_on_cards(p, carrier_for(p), attend_twice, got);
}

int main(int argc, char **argv) {
    if (argc != 2) return fprintf(stderr, "usage: test_on_gpu cases|COUNT\n"), 2;
    if (rsp_cuda_supports(0, NULL, NULL, NULL, NULL) != RSP_OK || cudaGetDeviceCount(&cards) != cudaSuccess)
        return fprintf(stderr, "%s\n", rsp_last_error()), 1;
    if (strcmp(argv[1], "cases") == 0)
        return run_cases(
            &(case_device){solve_here, RSP_BF16, .unit = 8e-3, .lse_slack = 1e-4, .bf16_growth = 1.6});
    int count = (int)strtol(argv[1], NULL, 10), failed = 0;
    for (int seed = 0; seed < count; seed++) {
        problem p = problem_for_cards((uint64_t)seed, 0);
        failed += !is_right_on_cards(p, carrier_for(&p));
    }
    printf("%d passed, %d failed\n", count - failed, failed);
    return failed > 0 || count < 1;
}
