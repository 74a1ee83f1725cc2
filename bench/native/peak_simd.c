/* Independent chains of multiply-adds on registers: as fast as this instruction set can go. */
#include "base/vector/vector.h"

enum { CHAINS = 6 * TILE_VECTORS };

double FOR_THIS_ISA(burn)(int64_t rounds, volatile float *sink);

/* Returns its flops. */
double FOR_THIS_ISA(burn)(int64_t rounds, volatile float *sink) {
    vec chains[CHAINS], a = vec_splat(*sink), b = vec_splat(*sink);
    UNROLL
    for (int i = 0; i < CHAINS; i++) chains[i] = vec_splat((float)i);
    for (int64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) chains[i] = vec_fma(a, b, chains[i]);
    }
    UNROLL
    for (int i = 1; i < CHAINS; i++) chains[0] = vec_add(chains[0], chains[i]);
    *sink = vec_total(chains[0]);
    return 2.0 * CHAINS * LANES * (double)rounds;
}
