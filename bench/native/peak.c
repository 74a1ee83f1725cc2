/* Prints the instruction set, then the seconds that all threads together take for 1e9 flops. */
#include "isa_list.h"
#include "native.h"

#define DECLARE(isa, present) double burn_##isa(int64_t rounds, volatile float *sink);
#define ENTRY(isa, present) burn_##isa,

RSP_EACH_ISA(DECLARE)
static double (*const BURNERS[])(int64_t, volatile float *) = {RSP_EACH_ISA(ENTRY)};

enum { ROUNDS = 1 << 24 };

static void burn(void *context, int64_t task, int thread) {
    (void)task, (void)thread;
    BURNERS[((const rsp_cpu *)context)->isa](ROUNDS, &(float){0.001F});
}

rsp_status time_peak(const request *r) {
    rsp_cpu *cpu;
    RSP_TRY(rsp_cpu_create((int)r->threads, NULL, &cpu));
    double flops = BURNERS[cpu->isa](ROUNDS, &(float){0.001F}) * (double)r->threads;
    puts(rsp_cpu_isa(cpu));
    for (int64_t i = 0; i < r->repeats; i++) {
        double start = rsp_seconds();
        rsp_pool_run(cpu->pool, r->threads, burn, cpu);
        printf("%.9f\n", (rsp_seconds() - start) / flops * 1e9);
    }
    rsp_cpu_destroy(cpu);
    return RSP_OK;
}
