/* The balanced layout. Ranks need equal tokens, for the MLP and memory, and equal area, for attention.
 *
 * Cut the tokens into atoms and lay them on a circle. To split P ranks into p and P - p, slide a window of
 * p/P of the atoms around it: the window's area averages p/P of the whole, so somewhere it passes that value.
 * Among the places within tolerance, take the one whose two cuts cross the fewest keys, and recurse. The
 * ranks are split between nodes before they are split inside one, so the first cuts are those that cost most.
 */
#include <math.h>

#include "plan/balance.h"

enum { ATOMS_PER_RANK = 512 };
#define TOLERANCE 0.02 /* the work above the mean that a rank may get, to save on keys */

typedef struct atom {
    double area;
    float crossing; /* the keys that a cut just before it would cross; 0 once that cut is made */
    int32_t index;
} atom;

typedef struct balancer {
    const rsp_nodes *nodes;
    int64_t tokens, atom_count;
    atom *spare;
    double mean_area; /* of a rank */
    int levels;
    rsp_run_list *runs;
} balancer;

static int64_t atom_start(const balancer *b, int64_t index) { return index * b->tokens / b->atom_count; }

static void weigh(const balancer *b, atom *atoms, const rsp_block *block, double layers) {
    int64_t index = block->slice.q0 * b->atom_count / b->tokens;
    for (rsp_range tokens = {0, atom_start(b, index)}; tokens.end < block->slice.q1; index++) {
        tokens = (rsp_range){tokens.end, atom_start(b, index + 1)};
        rsp_block part;
        if (!rsp_block_clip(block, tokens, RSP_ALL_ROWS, &part)) continue;
        rsp_range keys = rsp_key_rows(&part);
        int64_t before = rsp_length(rsp_intersect(keys, (rsp_range){0, tokens.start}));
        int64_t after = rsp_length(rsp_intersect(keys, (rsp_range){tokens.end, b->tokens}));
        atoms[index].area += layers * (double)rsp_block_work(&part);
        atoms[index].crossing += (float)(layers * (double)before);
        if (after > 0) atoms[index + 1].crossing += (float)(layers * (double)after);
    }
}

/* Where a window of `width` atoms for `inner` ranks should start. */
static int64_t place_window(const balancer *b, const atom *atoms, int64_t count, int64_t width, int inner,
                            int outer, int level) {
    double total = 0, inside = 0;
    for (int64_t i = 0; i < count; i++) {
        total += atoms[i].area;
        if (i + 1 == width) inside = total;
    }
    if (total == 0) return 0;
    /* Each level may use its share of the tolerance, on top of what the levels above it could. */
    double allowed = 1 + TOLERANCE * (double)rsp_min(level + 1, b->levels) / b->levels;
    double per_inner = 1 / (b->mean_area * inner), per_outer = 1 / (b->mean_area * outer);
    double best_excess = INFINITY, best_cost = INFINITY;
    int64_t best = 0;
    for (int64_t start = 0, end = width % count; start < count;
         start++, end = end + 1 < count ? end + 1 : 0) {
        double inner_load = inside * per_inner, outer_load = (total - inside) * per_outer;
        double load = inner_load > outer_load ? inner_load : outer_load,
               excess = load > allowed ? load : allowed;
        if (excess <= best_excess) {
            /* Load counts too, so that the tolerance is not spent on a handful of keys. */
            double cost =
                ((double)atoms[start].crossing + atoms[end].crossing + 1) * (load * load) * (load * load);
            if (excess < best_excess || cost < best_cost)
                best_excess = excess, best_cost = cost, best = start;
        }
        inside += atoms[end].area - atoms[start].area;
    }
    return best;
}

static rsp_status give(const balancer *b, const atom *atoms, int64_t count, int rank) {
    for (int64_t first = 0, last = 0; first < count; first = ++last) {
        while (last + 1 < count && atoms[last + 1].index == atoms[last].index + 1) last++;
        RSP_TRY(RSP_PUSH(*b->runs, (rsp_run){atom_start(b, atoms[first].index),
                                             atom_start(b, atoms[last].index + 1), rank}));
    }
    return RSP_OK;
}

/* About half of these places in the nodes' list of ranks: whole nodes, if they span several. */
static int first_part(const rsp_nodes *nodes, int first, int ranks) {
    int64_t middle = first + ranks / 2, node = nodes->of[nodes->ranks[middle]];
    int64_t below = nodes->first[node], above = nodes->first[node + 1];
    if (below <= first && above >= first + ranks) return ranks / 2;
    bool takes_below = below > first && (above == first + ranks || middle - below <= above - middle);
    return (int)((takes_below ? below : above) - first);
}

/* Atoms stay in ascending order. Where the nodes allow it, the part with the first atom gets the lower ranks.
 */
static rsp_status split(const balancer *b, atom *atoms, int64_t count, int first, int ranks, int level) {
    const rsp_nodes *nodes = b->nodes;
    if (ranks == 1 || count <= 1) return give(b, atoms, count, (int)nodes->ranks[first]);
    int inner = first_part(nodes, first, ranks), outer = ranks - inner;
    int64_t width = rsp_clamp(rsp_cut(count, ranks, inner), 1, count - 1);
    int64_t start = place_window(b, atoms, count, width, inner, outer, level), end = (start + width) % count;
    atoms[start].crossing = atoms[end].crossing = 0;

    /* One part is a stretch [low, high) that lacks the first atom: move it behind the other. */
    bool window_is_first = start == 0 || start + width > count;
    int64_t low = window_is_first ? end : start, moved = window_is_first ? count - width : width;
    memcpy(b->spare, atoms + low, (size_t)moved * sizeof *atoms);
    memmove(atoms + low, atoms + low + moved, (size_t)(count - low - moved) * sizeof *atoms);
    memcpy(atoms + count - moved, b->spare, (size_t)moved * sizeof *atoms);

    bool may_swap =
        inner == outer || nodes->of[nodes->ranks[first]] == nodes->of[nodes->ranks[first + ranks - 1]];
    int kept_ranks = window_is_first ? inner : outer, moved_ranks = ranks - kept_ranks;
    bool kept_is_lower = window_is_first || may_swap;
    RSP_TRY(
        split(b, atoms, count - moved, kept_is_lower ? first : first + moved_ranks, kept_ranks, level + 1));
    return split(b, atoms + count - moved, moved, kept_is_lower ? first + kept_ranks : first, moved_ranks,
                 level + 1);
}

static void weigh_pool(const balancer *b, atom *atoms, rsp_pool pool) {
    for (int64_t i = 0; i < b->atom_count && pool.tokens > 0; i++) {
        int64_t tokens = rsp_length(rsp_intersect((rsp_range){atom_start(b, i), atom_start(b, i + 1)},
                                                  (rsp_range){b->tokens - pool.tokens, b->tokens}));
        atoms[i].area += pool.work * (double)tokens / (double)pool.tokens;
    }
}

rsp_status rsp_balance(const rsp_weighted_mask *masks, int64_t mask_count, rsp_pool pool,
                       const rsp_nodes *nodes, rsp_run_list *runs) {
    balancer b = {.nodes = nodes, .tokens = masks[0].mask->tokens + pool.tokens, .runs = runs};
    b.atom_count = rsp_min(b.tokens, nodes->degree * ATOMS_PER_RANK);
    while (1 << b.levels < nodes->degree) b.levels++;
    atom *atoms;
    RSP_TRY(RSP_NEW(atoms, 2 * b.atom_count));
    b.spare = atoms + b.atom_count;
    for (int64_t i = 0; i < mask_count; i++)
        for (int64_t j = 0; j < masks[i].mask->blocks.count; j++)
            weigh(&b, atoms, &masks[i].mask->blocks.items[j], (double)masks[i].layers);
    weigh_pool(&b, atoms, pool);
    for (int64_t i = 0; i < b.atom_count; i++) atoms[i].index = (int32_t)i, b.mean_area += atoms[i].area;
    b.mean_area /= (double)nodes->degree;
    rsp_status status = split(&b, atoms, b.atom_count, 0, (int)nodes->degree, 0);
    free(atoms);
    return status;
}
