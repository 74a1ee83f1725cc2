/* An rsp_cpu: its threads, its scratch memory, and the kernels of the instruction set chosen at run time. */
#include <string.h>

#include "base/memory.h"
#include "isa_list.h"
#include "kernel/kernel.h"

#define DECLARE(isa, present) extern const rsp_kernels rsp_kernels_##isa;
#define TABLE(isa, present) &rsp_kernels_##isa,
#define NAME(isa, present) #isa,
#define SPACED_NAME(isa, present) " " #isa
#define PRESENT(isa, present) (present),

RSP_EACH_ISA(DECLARE)
static const rsp_kernels *const tables[] = {RSP_EACH_ISA(TABLE)};
static const char *const names[] = {RSP_EACH_ISA(NAME)};

const char *rsp_isa_name(int isa) { return isa < RSP_COUNT(names) ? names[isa] : NULL; }

static rsp_status choose_isa(const char *wanted, int *chosen) {
    const bool present[] = {RSP_EACH_ISA(PRESENT)};
    const char *source = wanted ? "" : "RINGSPAN_ISA: ";
    if (!wanted) wanted = getenv("RINGSPAN_ISA");
    if (!wanted) wanted = "";
    for (int isa = 0; isa < RSP_COUNT(names); isa++) {
        if (*wanted ? strcmp(wanted, names[isa]) != 0 : !present[isa]) continue;
        if (!present[isa]) return RSP_FAIL(RSP_UNSUPPORTED, "%sthis processor lacks %s", source, wanted);
        *chosen = isa;
        return RSP_OK;
    }
    return RSP_FAIL(RSP_UNSUPPORTED, "%sno kernels for '%s'; this build has:%s", source, wanted,
                    RSP_EACH_ISA(SPACED_NAME));
}

static rsp_status set_up(rsp_cpu *cpu, int threads, const char *isa) {
    RSP_TRY(choose_isa(isa, &cpu->isa));
    cpu->kernels = tables[cpu->isa];
    RSP_TRY(rsp_pool_create(threads, &cpu->pool));
    RSP_TRY(RSP_NEW(cpu->scratch, (int64_t)threads * RSP_SCRATCH_FLOATS));
    return RSP_NEW(cpu->progress, threads);
}

rsp_status rsp_cpu_create(int threads, const char *isa, rsp_cpu **cpu) {
    RSP_TRY(RSP_NEW(*cpu, 1));
    rsp_status status = set_up(*cpu, threads, isa);
    if (status != RSP_OK) {
        rsp_cpu_destroy(*cpu);
        *cpu = NULL;
    }
    return status;
}

void rsp_cpu_destroy(rsp_cpu *cpu) {
    if (!cpu) return;
    rsp_pool_destroy(cpu->pool);
    free(cpu->scratch);
    free(cpu->progress);
    free(cpu);
}

const char *rsp_cpu_isa(const rsp_cpu *cpu) { return names[cpu->isa]; }

int64_t rsp_cpu_bytes(int threads) { return (int64_t)threads * RSP_SCRATCH_FLOATS * (int64_t)sizeof(float); }

void rsp_cpu_run(rsp_cpu *cpu, int64_t count, rsp_task *task, void *context) {
    rsp_pool_run(cpu->pool, count, task, context);
}

void rsp_cpu_gemm(rsp_cpu *cpu, const rsp_gemm *gemm) { cpu->kernels->gemm(cpu, gemm); }
