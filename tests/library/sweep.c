/* The property test: drawn problems against float64, on every instruction set that runs here and on both the
 * thread transport and the checking one. It needs no test library, so it also runs cross-compiled.
 *
 *     sweep COUNT [FIRST_SEED]      RINGSPAN_TEST_FULL makes COUNT forty times as large */
#include <inttypes.h>
#include <stdio.h>

#include "support/gemm.h"
#include "support/numbers.h"
#include "support/solve.h"

enum { MOST_ISAS = 8 };

static bool attention_is_right(uint64_t seed, const char *isa) {
    problem p = problem_draw(seed);
    p.isa = isa;
    problem_fill(&p);
    answer want = reference_answer(&p), got = {0};
    rsp_status status = verify_problem(&p);
    bool right = true;
    for (int checking = 0; checking < 2 && status == RSP_OK && right; checking++) {
        status = solve(&p, checking, &got);
        right = status == RSP_OK && answers_agree(&p, &got, &want, usual_tolerance(p.shape.type));
        answer_free(&got);
    }
    if (status != RSP_OK) fprintf(stderr, "%s\n", rsp_last_error()), problem_print(&p);
    answer_free(&want);
    problem_free(&p);
    return right && status == RSP_OK;
}

int main(int argc, char **argv) {
    uint64_t count = argc > 1 ? strtoull(argv[1], NULL, 10) * (full_sweep() ? 40 : 1) : 1;
    uint64_t first = argc > 2 ? strtoull(argv[2], NULL, 10) : 0, failed = 0, sets = 0;
    rsp_cpu *cpus[MOST_ISAS];
    for (int isa = 0; rsp_isa_name(isa); isa++) {
        bool runs = rsp_cpu_create(2, rsp_isa_name(isa), &cpus[sets]) == RSP_OK;
        printf("%s: %s\n", rsp_isa_name(isa), runs ? "tested" : rsp_last_error());
        sets += runs;
    }
    for (uint64_t seed = first; seed < first + count && sets > 0; seed++) {
        rsp_cpu *cpu = cpus[seed % sets];
        failed += !(gemm_is_right(cpu, seed) && attention_is_right(seed, rsp_cpu_isa(cpu)));
    }
    for (uint64_t i = 0; i < sets; i++) rsp_cpu_destroy(cpus[i]);
    printf("%" PRIu64 " passed, %" PRIu64 " failed\n", count - failed, failed);
    return failed > 0 || sets == 0;
}
