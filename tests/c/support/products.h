#ifndef TESTS_PRODUCTS_H
#define TESTS_PRODUCTS_H

#include "kernel/kernel.h"

/* Draws a dense product, and holds the kernel's result against float64. */
bool product_is_right(rsp_cpu *cpu, uint64_t seed);

#endif
