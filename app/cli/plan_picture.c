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

/* `buffer` is large enough for all of the mask's slices. */
static void print_run(FILE *svg, const rsp_mask *mask, rsp_run run, rsp_slice *buffer) {
    double scale = (double)SIDE / (double)rsp_mask_tokens(mask);
    double start = (double)run.start * scale, length = (double)(run.end - run.start) * scale;
    print_rectangle(svg, LEFT - STRIP - 4, TOP + start, STRIP, length, run.rank);
    print_rectangle(svg, LEFT + start, TOP - STRIP - 4, length, STRIP, run.rank);
    fprintf(svg, "<path d=\"");
    int64_t count = rsp_mask_slices(mask, run.start, run.end, buffer, INT64_MAX);
    for (int64_t i = 0; i < count; i++) print_slice(svg, buffer[i], scale);
    fputc('"', svg);
    print_colour(svg, run.rank);
    fprintf(svg, "/>\n");
}

static void print_mask(FILE *svg, const preview *p, rsp_slice *buffer) {
    fprintf(svg, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"#f3f3f3\"/>\n", LEFT, TOP, SIDE,
            SIDE);
    for (int rank = 0; rank < p->degree; rank++) {
        int64_t count;
        const rsp_run *runs = rsp_layout_runs(p->layout, rank, &count);
        for (int64_t i = 0; i < count; i++) print_run(svg, p->mask, runs[i], buffer);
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
