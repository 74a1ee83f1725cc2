#include "native.h"

rsp_status time_product(const request *r) {
    void *a = NULL, *b = NULL;
    rsp_gemm p = {r->rows, r->columns, r->depth, .c_stride = r->columns};
    int64_t size = sizeof(float);
    rsp_cpu *cpu = NULL;
    rsp_status status;
    RSP_TRY_OR_DONE(rsp_cpu_create((int)r->threads, NULL, &cpu));
    RSP_TRY_OR_DONE(load_array(r, "a", p.rows * p.depth * size, &a));
    RSP_TRY_OR_DONE(load_array(r, "b", p.depth * p.columns * size, &b));
    RSP_TRY_OR_DONE(RSP_NEW(p.c, p.rows * p.columns));
    p.a = r->transpose_a ? rsp_transposed(a, p.rows) : rsp_row_major(a, p.depth);
    p.b = r->transpose_b ? rsp_transposed(b, p.depth) : rsp_row_major(b, p.columns);
    for (int64_t i = -1; i < r->repeats; i++) {
        double start = rsp_seconds();
        rsp_cpu_gemm(cpu, &p);
        if (i >= 0) printf("%.9f\n", rsp_seconds() - start);
    }
    status = store_array(r, "c", p.c, p.rows * p.columns * size);
done:
    free(a), free(b), free(p.c);
    rsp_cpu_destroy(cpu);
    return status;
}
