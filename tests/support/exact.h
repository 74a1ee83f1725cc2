/* What exact mode promises, on drawn problems and any device. */
#ifndef TESTS_EXACT_H
#define TESTS_EXACT_H

#include "support/cases.h"

/* Whether the forward results of `b` are those of `a` from token `first` on. */
bool same_bits(const problem *p, const answer *a, int64_t first, const answer *b, int64_t tokens);

/* How many problems change a bit when they are split in two other ways. Each must also match float64. */
int count_changed_bits(const case_device *device, uint64_t problems, bool exact);

/* Each document must have the same bits alone and packed. */
void check_alone_and_packed(const case_device *device, uint64_t problems);

#endif
