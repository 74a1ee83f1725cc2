/* Writes a simulation for Perfetto: a process for each rank, with a track of kernels and one of exchanges. */
#include <math.h>

#include "cli/plan.h"
#include "os/atomic.h"

static void print_activity(void *stream, const rsp_activity *activity) {
    fprintf(stream,
            ",\n{\"ph\": \"X\", \"name\": \"%s %s\", \"pid\": %d, \"tid\": %d, \"ts\": %.3f, \"dur\": %.3f}",
            activity->is_backward ? "backward" : "forward", activity->is_exchange ? "exchange" : "attention",
            activity->rank, 1 + activity->is_exchange, round(activity->start * 1e9) / 1e3,
            (round(activity->end * 1e9) - round(activity->start * 1e9)) / 1e3);
}

static void print_name(FILE *stream, const char *of, int rank, int track, const char *name) {
    fprintf(
        stream,
        "%s\n{\"ph\": \"M\", \"name\": \"%s_name\", \"pid\": %d, \"tid\": %d, \"args\": {\"name\": \"%s\"}}",
        rank || track ? "," : "", of, rank, track, name);
}

rsp_status preview_write_timeline(preview *p, const char *path) {
    atomic_file file;
    RSP_TRY(atomic_file_open(path, &file));
    fputs("{\"traceEvents\": [", file.stream);
    for (int rank = 0; rank < p->degree; rank++) {
        print_name(file.stream, "process", rank, 0, FORMAT(32, "rank %d (simulated)", rank));
        print_name(file.stream, "thread", rank, 1, "kernels");
        print_name(file.stream, "thread", rank, 2, "exchanges");
    }
    rsp_status status = rsp_simulate(p->simulator, print_activity, file.stream, &p->simulated);
    fputs("\n]}\n", file.stream);
    return atomic_file_close(&file, status);
}
