/* ringspan: context parallelism. Make a mask, a layout and a plan, then attend on a group. */
#ifndef RINGSPAN_RINGSPAN_H
#define RINGSPAN_RINGSPAN_H

#include <ringspan/attention.h>
#include <ringspan/collectives.h>
#include <ringspan/cpu.h>
#include <ringspan/group.h>
#include <ringspan/limits.h>
#include <ringspan/logprobs.h>
#include <ringspan/mask.h>
#include <ringspan/objective.h>
#include <ringspan/plan.h>
#include <ringspan/simulator.h>

#endif
