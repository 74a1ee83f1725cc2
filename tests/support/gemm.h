#ifndef TESTS_GEMM_H
#define TESTS_GEMM_H

#include "kernel/kernel.h"

/* Draws a GEMM, and holds the kernel's result against float64. */
bool gemm_is_right(rsp_cpu *cpu, uint64_t seed);

#endif
