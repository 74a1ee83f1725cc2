/* A transport between threads that behaves like a cluster's, only slower. It shares no code with the
 * simulator, which it is there to check.
 *
 * Ranks outnumber cores, so each is held to one `slowdown`th of a core, whatever the others do. */
#ifndef BENCH_SLOW_LINKS_H
#define BENCH_SLOW_LINKS_H

#include <ringspan/ringspan.h>

enum { MOST_SLOW_RANKS = 16 };

typedef struct slow_network slow_network;

/* Of `machine`, it takes the ranks per node and both bandwidths. */
rsp_status slow_network_create(const rsp_plan_options *machine, double slowdown, slow_network **network);
void slow_network_destroy(slow_network *network);

/* On the rank's own thread. */
rsp_status slow_network_join(slow_network *network, int rank, int degree, rsp_group **group);

#endif
