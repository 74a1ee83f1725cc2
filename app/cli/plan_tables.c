/* Prints a plan as JSON for programs, or as tables for people. */
#include <math.h>

#include "cli/plan.h"
#include "os/message.h"

enum { MOST_LISTED_RANKS = 64, CELL_BYTES = 32 };

static int64_t bytes_sent(const rsp_plan_summary *rank) {
    return rank->forward.bytes_sent + rank->backward.bytes_sent;
}
static int64_t bytes_received(const rsp_plan_summary *rank) {
    return rank->forward.bytes_received + rank->backward.bytes_received;
}
static int64_t buffer_bytes(const rsp_plan_summary *rank) {
    return rsp_max(rank->forward.buffer_bytes, rank->backward.buffer_bytes);
}

void preview_print_json(const preview *p) {
    printf("{\"ranks\": [");
    for (int rank = 0; rank < p->degree; rank++) {
        const rsp_plan_summary *s = &p->ranks[rank];
        int64_t count;
        const rsp_run *runs = rsp_layout_runs(p->layout, rank, &count);
        printf("%s\n{\"runs\": [", rank ? "," : "");
        for (int64_t i = 0; i < count; i++)
            printf("%s[%" PRId64 ", %" PRId64 "]", i ? ", " : "", runs[i].start, runs[i].end);
        printf("], \"pairs\": %" PRId64 ", \"keys_received\": %" PRId64 ", \"tokens\": %" PRId64
               ", \"computed_pairs\": %" PRId64 ", \"computed_heads\": %" PRId64,
               s->own_pairs, s->keys_received, s->tokens, s->pairs, s->heads);
        printf(", \"bytes_sent\": %" PRId64 ", \"bytes_received\": %" PRId64 ", \"buffer_bytes\": %" PRId64,
               bytes_sent(s), bytes_received(s), buffer_bytes(s));
        printf(", \"bytes_sent_between_nodes\": %" PRId64 ", \"bytes_received_between_nodes\": %" PRId64 "}",
               s->bytes_sent_between_nodes, s->bytes_received_between_nodes);
    }
    printf("\n], \"layout\": \"%s\", \"strategy\": \"%s\", \"ulysses_degree\": %d, \"predicted_seconds\": "
           "%.6g, \"seconds\": %.6f",
           LAYOUT_NAMES[rsp_layout_kind_of(p->layout)], STRATEGY_NAMES[p->chosen.strategy],
           p->chosen.ulysses_degree, p->predicted_seconds, p->planning_seconds);
    const rsp_simulation *s = &p->simulated;
    if (p->simulator)
        printf(", \"simulated_seconds\": %.6g, \"ideal_seconds\": %.6g, \"computing_seconds\": %.6g, "
               "\"link_seconds\": %.6g, \"node_link_seconds\": %.6g}\n",
               s->seconds, s->ideal, s->computing, s->link, s->node_link);
    else
        puts(", \"simulated_seconds\": null}");
}

#define SHOW_SECONDS(seconds) \
    FORMAT(CELL_BYTES / 2, "%.4g %s", (seconds) < 1 ? (seconds)*1e3 : (seconds), (seconds) < 1 ? "ms" : "s")

enum { TOKENS, RUNS, WORK, KEYS, SENT, RECEIVED, BUFFERS, COLUMNS };

static void figures_of(const preview *p, int rank, double figures[COLUMNS]) {
    const rsp_plan_summary *s = &p->ranks[rank];
    int64_t runs;
    rsp_layout_runs(p->layout, rank, &runs);
    const double all[COLUMNS] = {
        (double)s->tokens,        (double)runs,          preview_work(p, rank) / preview_mean_work(p),
        (double)s->keys_received, (double)bytes_sent(s), (double)bytes_received(s),
        (double)buffer_bytes(s)};
    memcpy(figures, all, sizeof all);
}

static void print_figures(const char *label, const double figures[COLUMNS]) {
    printf("%6s %10.0f %6.0f %10.3f %14.0f", label, figures[TOKENS], figures[RUNS], figures[WORK],
           figures[KEYS]);
    for (int column = SENT; column < COLUMNS; column++) printf(" %11s", SHOW_BYTES(figures[column]));
    putchar('\n');
}

static void print_ranks(const preview *p) {
    double least[COLUMNS], mean[COLUMNS] = {0}, most[COLUMNS] = {0}, figures[COLUMNS];
    for (int column = 0; column < COLUMNS; column++) least[column] = INFINITY;
    printf("%6s %10s %6s %10s %14s %11s %11s %11s\n", "rank", "tokens", "runs", "work/mean", "keys received",
           "sent", "received", "buffers");
    for (int rank = 0; rank < p->degree; rank++) {
        figures_of(p, rank, figures);
        for (int column = 0; column < COLUMNS; column++) {
            least[column] = fmin(least[column], figures[column]);
            mean[column] += figures[column] / p->degree;
            most[column] = fmax(most[column], figures[column]);
        }
        if (p->degree <= MOST_LISTED_RANKS || rank < 8 || rank >= p->degree - 8)
            print_figures(FORMAT(CELL_BYTES, "%d", rank), figures);
        if (p->degree > MOST_LISTED_RANKS && rank == 8) printf("%6s (--json lists every rank)\n", "...");
    }
    print_figures("least", least);
    print_figures("mean", mean);
    print_figures("most", most);
}

static rsp_status print_prediction(const preview *p, rsp_layout_kind kind, rsp_strategy strategy) {
    rsp_plan_options how = p->asked;
    how.strategy = strategy;
    if (strategy == p->chosen.strategy) how.key_budget = p->chosen.key_budget;
    if (strategy != RSP_STRATEGY_HYBRID) how.ulysses_degree = 0;
    bool is_own = kind == rsp_layout_kind_of(p->layout);
    rsp_layout *other = NULL;
    if (!is_own)
        RSP_TRY(
            rsp_layout_create(kind, (const rsp_mask *[]){p->mask}, 1, p->degree, NULL, &p->asked, &other));
    double seconds;
    rsp_status status = rsp_predict(p->mask, is_own ? p->layout : other, &p->shape, &how, &seconds);
    rsp_layout_destroy(other);

    char cell[CELL_BYTES] = "over budget", ulysses[CELL_BYTES / 2] = "";
    if (strategy == RSP_STRATEGY_HYBRID) snprintf(ulysses, sizeof ulysses, " (U=%d)", how.ulysses_degree);
    if (status == RSP_OK) snprintf(cell, sizeof cell, "%s%s", SHOW_SECONDS(seconds), ulysses);
    printf(" %17s%c", cell, is_own && strategy == p->chosen.strategy ? '*' : ' ');
    return status == RSP_INVALID ? RSP_OK : status;
}

static const char *limit_of(const rsp_simulation *s, double latency) {
    if (s->seconds * 0.95 <= s->ideal) return "the kernels";
    if (latency > fmax(s->computing, fmax(s->link, s->node_link))) return "latency";
    if (fmax(s->link, s->node_link) > s->computing)
        return s->link > s->node_link ? "the links between nodes" : "the links inside a node";
    if (s->computing - s->ideal >= s->seconds - s->computing) return "uneven work";
    return "waiting, for transfers that no kernel hides or for other ranks";
}

static void print_simulation(const preview *p) {
    const rsp_plan_options *o = &p->asked;
    const rsp_simulation *s = &p->simulated;
    printf("\nThe machine: %.3g flop/s a rank and %.3g B/s inside a node", o->flops, o->node_bandwidth);
    if (o->ranks_per_node > 0)
        printf(" of %" PRId64 " ranks, %.3g B/s between nodes", o->ranks_per_node, o->bandwidth);
    int64_t between = 0;
    for (int rank = 0; rank < p->degree; rank++) between += p->ranks[rank].bytes_sent_between_nodes;
    printf(".\n%s cross between nodes.\n", SHOW_BYTES(between));
    if (!p->simulator) {
        printf("Not simulated: the job is over the limit of %d transfers.\n", RSP_MAX_SIMULATED_TRANSFERS);
        return;
    }
    printf(
        "Simulated, not measured: %s, which is %.2f of the speed with free transfers and perfect balance.\n",
        SHOW_SECONDS(s->seconds), s->seconds > 0 ? s->ideal / s->seconds : 1);
    printf("The busiest rank computes for %s. The busiest link is in use for %s between nodes, and %s inside "
           "one.\n",
           SHOW_SECONDS(s->computing), SHOW_SECONDS(s->link), SHOW_SECONDS(s->node_link));
    printf("The speed is limited by %s.\n", limit_of(s, o->latency));
}

static rsp_status print_predictions(const preview *p) {
    enum { MOST_RUN_PAIRS = 1 << 22 }; /* so that layouts with runs for each document are estimated quickly */
    enum { MOST_COMPARED_RANKS = 1024 };
    if (p->degree > MOST_COMPARED_RANKS) {
        printf("Predicted, not measured: %s.\n", SHOW_SECONDS(p->predicted_seconds));
        return RSP_OK;
    }
    printf("\nPredicted, not measured, by the cost model (* is the plan above):\n%-16s", "");
    for (int strategy = RSP_STRATEGY_RING; STRATEGY_NAMES[strategy]; strategy++)
        printf(" %17s ", STRATEGY_NAMES[strategy]);
    putchar('\n');
    for (rsp_layout_kind kind = RSP_LAYOUT_CONTIGUOUS; LAYOUT_NAMES[kind]; kind++) {
        bool is_slow =
            p->documents * p->degree * (kind == RSP_LAYOUT_ZIGZAG_DOCUMENTS ? p->degree : 1) >
                MOST_RUN_PAIRS ||
            (kind == RSP_LAYOUT_ZIGZAG_DOCUMENTS && p->documents > rsp_max_zigzag_documents(p->degree));
        bool tells_little = (kind == RSP_LAYOUT_ZIGZAG_DOCUMENTS || kind == RSP_LAYOUT_WHOLE_DOCUMENTS) &&
                            (p->documents == 1 || is_slow);
        if (tells_little && kind != rsp_layout_kind_of(p->layout)) continue;
        printf("%-16s", LAYOUT_NAMES[kind]);
        for (rsp_strategy strategy = RSP_STRATEGY_RING; STRATEGY_NAMES[strategy]; strategy++)
            RSP_TRY(print_prediction(p, kind, strategy));
        putchar('\n');
    }
    return RSP_OK;
}

rsp_status preview_print_tables(const preview *p) {
    printf("%" PRId64 " tokens in %" PRId64 " document%s, %" PRId64 " pairs; %" PRId64 " heads over %" PRId64
           " of size %" PRId64 "\n",
           rsp_mask_tokens(p->mask), p->documents, plural(p->documents), rsp_mask_pairs(p->mask),
           p->shape.heads, p->shape.kv_heads, p->shape.dim);
    printf("layout %s, strategy %s", LAYOUT_NAMES[rsp_layout_kind_of(p->layout)],
           STRATEGY_NAMES[p->chosen.strategy]);
    if (p->chosen.strategy == RSP_STRATEGY_HYBRID)
        printf(" in Ulysses groups of %d", p->chosen.ulysses_degree);
    printf("; a rank plans in %.1f ms. Bytes are for one layer, forward plus backward.\n\n",
           p->planning_seconds * 1e3);
    print_ranks(p);
    print_simulation(p);
    return print_predictions(p);
}
