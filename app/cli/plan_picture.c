/* A preview as SVG: the mask, each query's row in its owner's colour, beside a bar of work for each rank. */
#include <math.h>

#include "cli/plan.h"
#include "io/draft.h"
#include "plan/layout.h"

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

/* A tight slice is a rectangle less two corners. What is thinner than a pixel is widened to one. */
static void print_slice(FILE *svg, rsp_slice s, double scale) {
    double top_end = (double)(s.q0 + s.hi) + 0.5, right_start = (double)(s.k1 - s.hi) - 0.5;
    double bottom_start = (double)(s.q1 + s.lo) - 0.5, left_end = (double)(s.k0 - s.lo) + 0.5;
    double k0 = (double)s.k0, k1 = (double)s.k1, q0 = (double)s.q0, q1 = (double)s.q1;
    const double corners[][2] = {{k0, q0}, {top_end, q0},      {k1, right_start},
                                 {k1, q1}, {bottom_start, q1}, {k0, left_end}};
    for (int i = 0; i < RSP_COUNT(corners); i++)
        fprintf(svg, "%c%.2f %.2f", i ? 'L' : 'M',
                LEFT + corners[i][0] * scale + (i >= 1 && i <= 3 ? 0.4 : -0.4), TOP + corners[i][1] * scale);
    fputc('Z', svg);
}

static void print_mask(FILE *svg, const preview *p) {
    const rsp_mask *mask = p->mask;
    double scale = (double)SIDE / (double)mask->tokens;
    fprintf(svg, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"#f3f3f3\"/>\n", LEFT, TOP, SIDE,
            SIDE);
    for (int64_t i = 0; i < p->layout->run_count; i++) {
        rsp_run run = p->layout->by_start[i];
        rsp_range rows = {run.start, run.end},
                  near = rsp_blocks_near(mask->blocks.items, mask->blocks.count, rows);
        double start = (double)run.start * scale, length = (double)rsp_length(rows) * scale;
        print_rectangle(svg, LEFT - STRIP - 4, TOP + start, STRIP, length, run.rank);
        print_rectangle(svg, LEFT + start, TOP - STRIP - 4, length, STRIP, run.rank);
        fprintf(svg, "<path d=\"");
        for (int64_t j = near.start; j < near.end; j++) {
            rsp_block part;
            if (rsp_block_clip(&mask->blocks.items[j], rows, RSP_ALL_ROWS, &part))
                print_slice(svg, part.slice, scale);
        }
        fputc('"', svg);
        print_colour(svg, run.rank);
        fprintf(svg, "/>\n");
    }
    fprintf(svg, "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">keys, by owner</text>\n", LEFT + SIDE / 2,
            TOP - STRIP - 12);
    fprintf(
        svg,
        "<text transform=\"translate(%d %d) rotate(-90)\" text-anchor=\"middle\">queries, by owner</text>\n",
        LEFT - STRIP - 12, TOP + SIDE / 2);
}

static void print_bars(FILE *svg, const preview *p) {
    double most = 0, mean = preview_mean_work(p), pitch = (double)SIDE / p->degree,
           gap = p->degree <= 96 ? pitch * 0.12 : 0;
    for (int rank = 0; rank < p->degree; rank++) most = fmax(most, preview_work(p, rank));
    for (int rank = 0; rank < p->degree; rank++) {
        double y = TOP + rank * pitch, width = BARS_WIDTH * preview_work(p, rank) / most,
               middle = y + pitch / 2 + 4;
        print_rectangle(svg, BARS_LEFT, y + gap, width, pitch - 2 * gap, rank);
        if (rank % rsp_divide_up(p->degree, MOST_LABELS) != 0) continue;
        fprintf(svg, "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">rank %d</text>\n", BARS_LEFT - 6, middle,
                rank);
        fprintf(svg, "<text x=\"%d\" y=\"%.1f\">%.2f</text>\n", BARS_LEFT + BARS_WIDTH + 8, middle,
                preview_work(p, rank) / mean);
    }
    fprintf(svg, "<path d=\"M%.1f %dv%d\" stroke=\"#222\" stroke-dasharray=\"4 3\"/>\n",
            BARS_LEFT + BARS_WIDTH * mean / most, TOP - 6, SIDE + 12);
    fprintf(svg, "<text x=\"%d\" y=\"%d\">work over the mean (dashed)</text>\n", BARS_LEFT, TOP - STRIP - 12);
}

rsp_status preview_draw(const preview *p, const char *path) {
    draft_file draft;
    RSP_TRY(draft_start(path, &draft));
    FILE *svg = draft.stream;
    fprintf(svg,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\" "
            "font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n",
            WIDTH, HEIGHT, WIDTH, HEIGHT);
    fprintf(svg, "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n");
    fprintf(svg,
            "<text x=\"%d\" y=\"30\" font-size=\"16\">%" PRId64 " tokens in %" PRId64
            " document%s on %d ranks: layout %s, strategy %s</text>\n",
            LEFT - STRIP - 4, p->mask->tokens, p->documents, p->documents == 1 ? "" : "s", p->degree,
            LAYOUT_NAMES[p->layout->kind], STRATEGY_NAMES[p->chosen.strategy]);
    print_mask(svg, p);
    print_bars(svg, p);
    fprintf(svg, "</svg>\n");
    return draft_finish(&draft, RSP_OK);
}
