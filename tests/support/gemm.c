#include "support/gemm.h"

#include <inttypes.h>
#include <stdio.h>

#include "support/numbers.h"

/* Exactly as large as its last element needs, so that the address sanitizer sees any read past it. */
static rsp_matrix draw_matrix(uint64_t *random, int64_t rows, int64_t columns, bool transposed) {
    int64_t lines = transposed ? columns : rows, width = transposed ? rows : columns,
            stride = width + between(random, 1, 3);
    int64_t count = lines > 0 ? (lines - 1) * stride + width : 0;
    float *data = zeros(count > 0 ? count - 1 : 0, sizeof *data);
    for (int64_t i = 0; i < count; i++) data[i] = (float)(2 * uniform(random) - 1);
    return transposed ? rsp_transposed(data, stride) : rsp_row_major(data, stride);
}

static double at(rsp_matrix m, int64_t i, int64_t j) {
    return m.data[i * m.row_stride + j * m.column_stride];
}

bool gemm_is_right(rsp_cpu *cpu, uint64_t seed) {
    uint64_t random = seed;
    int64_t sizes[3], long_side = between(&random, 0, 5);
    for (int i = 0; i < 3; i++) sizes[i] = between(&random, i < 2, i == long_side ? 900 : 70);
    rsp_gemm p = {.rows = sizes[0], .columns = sizes[1], .depth = sizes[2], .add = one_in(&random, 2)};
    p.a = draw_matrix(&random, p.rows, p.depth, one_in(&random, 2));
    p.b = draw_matrix(&random, p.depth, p.columns, one_in(&random, 2));
    uint64_t again = random;
    rsp_matrix c = draw_matrix(&random, p.rows, p.columns, false),
               before = draw_matrix(&again, p.rows, p.columns, false);
    p.c = (float *)c.data, p.c_stride = c.row_stride;
    rsp_cpu_gemm(cpu, &p);

    bool right = true;
    for (int64_t i = 0; i < p.rows; i++) {
        for (int64_t j = 0; j < (i + 1 < p.rows ? p.c_stride : p.columns); j++) {
            double want = p.add || j >= p.columns ? at(before, i, j) : 0;
            for (int64_t k = 0; k < p.depth && j < p.columns; k++) want += at(p.a, i, k) * at(p.b, k, j);
            right &= fabs(at(c, i, j) - want) <= 1e-6 + 1e-7 * (double)p.depth;
        }
    }
    if (!right) fprintf(stderr, "GEMM %" PRIu64 " is wrong on %s\n", seed, rsp_cpu_isa(cpu));
    free((void *)p.a.data), free((void *)p.b.data), free(p.c), free((void *)before.data);
    return right;
}
