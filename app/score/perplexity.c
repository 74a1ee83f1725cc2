#include "score/perplexity.h"

#include <inttypes.h>
#include <math.h>

static int64_t last_of(int band) { return (int64_t)16 << band; }

void perplexity_add(perplexity *p, int64_t position, float logprob) {
    int band = 0;
    while (position > last_of(band)) band++;
    p->targets[band]++;
    p->losses[band] -= logprob;
}

void perplexity_print(const perplexity *p, FILE *stream) {
    int64_t targets = 0;
    double loss = 0;
    for (int band = 0; band < POSITION_BANDS; band++) targets += p->targets[band], loss += p->losses[band];
    if (targets == 0) {
        fputs("no token has a target, so there is no perplexity\n", stream);
        return;
    }
    fprintf(stream, "perplexity %.6g (loss %.6f) over %" PRId64 " targets\n%21s %12s %12s\n",
            exp(loss / (double)targets), loss / (double)targets, targets, "positions", "targets",
            "perplexity");
    for (int band = 0; band < POSITION_BANDS; band++) {
        char positions[48];
        if (p->targets[band] == 0) continue;
        snprintf(positions, sizeof positions, "%" PRId64 " to %" PRId64, band ? last_of(band - 1) + 1 : 1,
                 last_of(band));
        fprintf(stream, "%21s %12" PRId64 " %12.6g\n", positions, p->targets[band],
                exp(p->losses[band] / (double)p->targets[band]));
    }
}
