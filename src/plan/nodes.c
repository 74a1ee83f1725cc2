#include "plan/nodes.h"

#include "base/memory.h"
#include "base/sorted.h"

typedef struct named_rank {
    int64_t name, rank;
} named_rank;

static int64_t name_of_node(const rsp_plan_options *options, int64_t rank) {
    if (options->nodes) return options->nodes[rank];
    return options->ranks_per_node > 0 ? rank / options->ranks_per_node : 0;
}

/* Names each rank's node after its lowest rank, and sorts by that name and then by rank. */
static void sort_by_node(const rsp_plan_options *options, int64_t degree, named_rank *sorted) {
    for (int64_t rank = 0; rank < degree; rank++)
        sorted[rank] = (named_rank){name_of_node(options, rank), rank};
    if (!options->nodes) return;
    rsp_sort_by_start(sorted, degree, sizeof *sorted);
    for (int64_t first = 0, end = 0; first < degree; first = end) {
        int64_t lowest = degree;
        for (; end < degree && sorted[end].name == sorted[first].name; end++)
            lowest = rsp_min(lowest, sorted[end].rank);
        for (int64_t i = first; i < end; i++) sorted[i].name = lowest * degree + sorted[i].rank;
    }
    rsp_sort_by_start(sorted, degree, sizeof *sorted);
    for (int64_t i = 0; i < degree; i++) sorted[i].name /= degree;
}

static void fill(rsp_nodes *nodes, int64_t degree, const named_rank *sorted) {
    nodes->degree = nodes->smallest = degree;
    nodes->of = nodes->storage, nodes->ranks = nodes->of + degree, nodes->first = nodes->ranks + degree;
    for (int64_t i = 0; i < degree; i++) {
        nodes->ranks[i] = sorted[i].rank;
        nodes->of[sorted[i].rank] = nodes->count;
        if (i + 1 == degree || sorted[i + 1].name != sorted[i].name) nodes->first[++nodes->count] = i + 1;
    }
    for (int64_t node = 0; node < nodes->count; node++) {
        nodes->smallest = rsp_min(nodes->smallest, rsp_node_size(nodes, node));
        nodes->largest = rsp_max(nodes->largest, rsp_node_size(nodes, node));
    }
}

rsp_status rsp_nodes_find(const rsp_plan_options *options, int degree, rsp_nodes **nodes) {
    named_rank *sorted;
    *nodes = NULL;
    RSP_TRY(RSP_NEW(sorted, degree));
    sort_by_node(options, degree, sorted);
    *nodes = rsp_allocate(1, sizeof **nodes + (3 * (size_t)degree + 1) * sizeof(int64_t));
    if (*nodes) fill(*nodes, degree, sorted);
    free(sorted);
    return *nodes ? RSP_OK : RSP_NO_MEMORY;
}
