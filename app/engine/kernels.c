/* Picks the kernels for the processor's instruction set. */
#include "engine/kernels.h"

#include "isa_list.h"

#define DECLARE(isa, present) extern const layer_kernels layer_kernels_##isa;
#define ROW(isa, present) {#isa, &layer_kernels_##isa},

RSP_EACH_ISA(DECLARE)

const layer_kernels *layer_kernels_for(const rsp_cpu *cpu) {
    static const struct {
        const char *isa;
        const layer_kernels *kernels;
    } rows[] = {RSP_EACH_ISA(ROW)};
    int row = 0;
    while (strcmp(rows[row].isa, rsp_cpu_isa(cpu)) != 0) row++;
    return rows[row].kernels;
}

void clear_floats(rsp_cpu *cpu, float *values, int64_t count) {
    enum { WIDTH = 1 << 15 };
    int64_t rows = count / WIDTH;
    layer_kernels_for(cpu)->start_rows(cpu, (matrix){values, rows, WIDTH, WIDTH}, NO_MATRIX, NULL);
    memset(values + rows * WIDTH, 0, (size_t)(count % WIDTH) * sizeof *values);
}
