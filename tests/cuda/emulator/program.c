/* Gives the emulated program its settings, from words such as "eager=1 drop=102" in RINGSPAN_EMULATOR. With
 * "report=1" it prints a line of counts when it ends. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "emulator/checking.h"
#include "gpu/gpu.h"

/* Both are linked in. */
rsp_status cublas_load(void) { return RSP_OK; }
rsp_status nccl_load(void) { return RSP_OK; }

static int64_t setting(const char *name) {
    const char *words = getenv("RINGSPAN_EMULATOR"), *found = words ? strstr(words, name) : NULL;
    return found ? strtoll(found + strlen(name), NULL, 10) : 0;
}

static void report(void) {
    const checking_counts *c = &checking_counted;
    fprintf(stderr,
            "{\"host_waits\": %" PRId64 ", \"allocated\": %" PRId64 ", \"pinned\": %" PRId64 ", \"waits\": [",
            c->host_waits, c->allocated, c->pinned);
    for (int kind = 0, printed = 0; kind < WAIT_KINDS; kind++)
        if (c->waits[kind]) fprintf(stderr, printed++ ? ", %d" : "%d", kind);
    fprintf(stderr, "], \"left\": %d}\n", checking_reset((checking_settings){0}));
}

__attribute__((constructor)) static void start(void) {
    checking_reset((checking_settings){.eager_transfers = setting("eager="),
                                       .dropped_kind = (int)setting("drop="),
                                       .most_bytes = setting("memory="),
                                       .stuck_joins = (int)setting("stuck="),
                                       .failing_gemm = (int)setting("fail="),
                                       .hanging_gemm = (int)setting("hang="),
                                       .is_one_process_of_many = getenv("OMPI_COMM_WORLD_SIZE") != NULL});
    /* A kernel that reads a table too early may never end. */
    if (setting("drop=")) setrlimit(RLIMIT_CPU, &(struct rlimit){5, 5});
    if (setting("report=")) atexit(report);
}
