/* Draws a plan as SVG: the mask, with each row in its rank's colour, beside a bar of work for each rank. */
#include <math.h>

#include "cli/plan.h"
#include "os/atomic.h"
#include "os/message.h"

enum {
    LEFT = 56,
    TOP = 84,
    SIDE = 480,
    STRIP = 10,
    BARS_LEFT = LEFT + SIDE + 76,
    BARS_WIDTH = 220,
    MOST_LABELS = 32
};
enum { WIDTH = BARS_LEFT + BARS_WIDTH + 56, HEIGHT = TOP + SIDE + 24 };

/* Hues a golden angle apart, in three shades, keep neighbours distinct at any degree. */
static void print_colour(FILE *svg, int rank) {
    double hue = fmod(210 + 137.508 * rank, 360) / 30;
    fprintf(svg, " fill=\"#");
    for (int channel = 0; channel < 3; channel++) {
        double k = fmod(hue + 12 - 4 * channel, 12);
        fprintf(svg, "%02x",
                (int)(255 * (0.46 + 0.09 * (rank % 3) - 0.27 * fmax(-1, fmin(fmin(k - 3, 9 - k), 1)))));
    }
    fputc('"', svg);
}

static void print_rectangle(FILE *svg, double x, double y, double width, double height, int rank) {
    fprintf(svg, "<rect x=\"%.2f\" y=\"%.2f\" width=\"%.2f\" height=\"%.2f\"", x, y, width, height);
    print_colour(svg, rank);
    fprintf(svg, "/>\n");
}

/* The mask is drawn in cells of at least a pixel. A cell is filled if it has a pair, or lies between two of a
 * slice. */
typedef struct grid {
    const rsp_mask *mask;
    int64_t tokens, cells;
    int owners[SIDE];  /* of each cell's first token */
    rsp_slice *slices; /* with room for all of the mask's */
} grid;

static int64_t cell_of(const grid *g, int64_t token) { return token * g->cells / g->tokens; }
static int64_t first_token_of(const grid *g, int64_t cell) {
    return rsp_divide_up(cell * g->tokens, g->cells);
}

static void find_owners(const preview *p, grid *g) {
    for (int rank = 0; rank < p->degree; rank++) {
        int64_t count;
        const rsp_run *runs = rsp_layout_runs(p->layout, rank, &count);
        for (int64_t i = 0; i < count; i++)
            for (int64_t cell = cell_of(g, runs[i].start); first_token_of(g, cell) < runs[i].end; cell++)
                if (first_token_of(g, cell) >= runs[i].start) g->owners[cell] = rank;
    }
}

static void print_row(FILE *svg, const grid *g, int64_t y) {
    int64_t opened[SIDE + 1] = {0}; /* the slices that start at each cell, less those that have ended */
    int64_t count =
        rsp_mask_slices(g->mask, first_token_of(g, y), first_token_of(g, y + 1), g->slices, INT64_MAX);
    for (int64_t i = 0; i < count; i++)
        opened[cell_of(g, g->slices[i].k0)]++, opened[cell_of(g, g->slices[i].k1 - 1) + 1]--;
    for (int64_t cell = 0, open = 0, start = 0; cell <= g->cells; open += opened[cell++]) {
        if (open == 0) start = cell;
        if (open > 0 && open + opened[cell] == 0)
            fprintf(svg, "M%" PRId64 " %" PRId64 "H%" PRId64 "v1H%" PRId64 "z", start, y, cell, start);
    }
}

/* The rows from `first` to `end` have one owner. */
static void print_rows(FILE *svg, const grid *g, int64_t first, int64_t end) {
    double scale = (double)SIDE / (double)g->cells, start = (double)first * scale,
           length = (double)(end - first) * scale;
    print_rectangle(svg, LEFT - STRIP - 4, TOP + start, STRIP, length, g->owners[first]);
    print_rectangle(svg, LEFT + start, TOP - STRIP - 4, length, STRIP, g->owners[first]);
    fprintf(svg, "<path transform=\"translate(%d %d) scale(%.6g)\" d=\"", LEFT, TOP, scale);
    for (int64_t y = first; y < end; y++) print_row(svg, g, y);
    fputc('"', svg);
    print_colour(svg, g->owners[first]);
    fprintf(svg, "/>\n");
}

static void print_mask(FILE *svg, const preview *p, rsp_slice *buffer) {
    grid g = {p->mask, rsp_mask_tokens(p->mask), rsp_min(rsp_mask_tokens(p->mask), SIDE), .slices = buffer};
    find_owners(p, &g);
    fprintf(svg, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"#f3f3f3\"/>\n", LEFT, TOP, SIDE,
            SIDE);
    for (int64_t first = 0, end = 0; first < g.cells; first = end) {
        while (end < g.cells && g.owners[end] == g.owners[first]) end++;
        print_rows(svg, &g, first, end);
    }
    fprintf(svg, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">keys, by owner</text>\n", LEFT + SIDE / 2,
            TOP - STRIP - 12);
    fprintf(
        svg,
        "<text transform=\"translate(%d %d) rotate(-90)\" text-anchor=\"middle\">queries, by owner</text>\n",
        LEFT - STRIP - 12, TOP + SIDE / 2);
}

/* Ranks that share a pixel get one bar: that of the busiest. */
static void print_bars(FILE *svg, const preview *p) {
    int bars = (int)rsp_min(p->degree, SIDE);
    double most = 0, mean = preview_mean_work(p), pitch = (double)SIDE / bars,
           gap = bars <= 96 ? pitch * 0.12 : 0;
    for (int rank = 0; rank < p->degree; rank++) most = fmax(most, preview_work(p, rank));
    for (int bar = 0; bar < bars; bar++) {
        int rank = (int)rsp_cut(p->degree, bars, bar);
        for (int other = rank; other < rsp_cut(p->degree, bars, bar + 1); other++)
            if (preview_work(p, other) > preview_work(p, rank)) rank = other;
        double y = TOP + bar * pitch, width = BARS_WIDTH * preview_work(p, rank) / most,
               middle = y + pitch / 2 + 4;
        print_rectangle(svg, BARS_LEFT, y + gap, width, pitch - 2 * gap, rank);
        if (bar % rsp_divide_up(bars, MOST_LABELS) != 0) continue;
        fprintf(svg, "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">rank %d</text>\n", BARS_LEFT - 6, middle,
                rank);
        fprintf(svg, "<text x=\"%d\" y=\"%.1f\">%.2f</text>\n", BARS_LEFT + BARS_WIDTH + 8, middle,
                preview_work(p, rank) / mean);
    }
    fprintf(svg, "<path d=\"M%.1f %dv%d\" stroke=\"#222\" stroke-dasharray=\"4 3\"/>\n",
            BARS_LEFT + BARS_WIDTH * mean / most, TOP - 6, SIDE + 12);
    fprintf(svg, "<text x=\"%d\" y=\"%d\">work over the mean (dashed)</text>\n", BARS_LEFT, TOP - STRIP - 12);
}

static rsp_status draw(const preview *p, const char *path, rsp_slice *buffer) {
    atomic_file file;
    RSP_TRY(atomic_file_open(path, &file));
    FILE *svg = file.stream;
    fprintf(svg,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\" "
            "font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n",
            WIDTH, HEIGHT, WIDTH, HEIGHT);
    fprintf(svg, "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n");
    fprintf(svg,
            "<text x=\"%d\" y=\"30\" font-size=\"16\">%" PRId64 " tokens in %" PRId64
            " document%s on %d ranks: layout %s, strategy %s</text>\n",
            LEFT - STRIP - 4, rsp_mask_tokens(p->mask), p->documents, plural(p->documents), p->degree,
            LAYOUT_NAMES[rsp_layout_kind_of(p->layout)], STRATEGY_NAMES[p->chosen.strategy]);
    print_mask(svg, p, buffer);
    print_bars(svg, p);
    fprintf(svg, "</svg>\n");
    return atomic_file_close(&file, RSP_OK);
}

rsp_status preview_draw(const preview *p, const char *path) {
    rsp_slice *buffer;
    RSP_TRY(RSP_NEW(buffer, rsp_mask_slices(p->mask, 0, rsp_mask_tokens(p->mask), NULL, 0)));
    rsp_status status = draw(p, path, buffer);
    free(buffer);
    return status;
}
