#include "model/layers.h"

#include "isa_list.h"

#define DECLARE(isa, present) extern const layer_kernels layer_kernels_##isa;
#define TABLE(isa, present) &layer_kernels_##isa,

RSP_EACH_ISA(DECLARE)

const layer_kernels *layer_kernels_for(const rsp_cpu *cpu) {
    static const layer_kernels *const tables[] = {RSP_EACH_ISA(TABLE)};
    return tables[cpu->isa];
}

void clear_floats(rsp_cpu *cpu, float *values, int64_t count) {
    enum { ROW = 1 << 15 };
    int64_t rows = count / ROW;
    cpu->kernels->clear(cpu, &(rsp_array){values, RSP_F32, rows, 1, ROW, ROW, 0});
    memset(values + rows * ROW, 0, (size_t)(count % ROW) * sizeof *values);
}
