/* Takes each barrier, wait and fence out of the kernels in turn, and shows that the emulator then gives a
 * fault or a wrong result. It finds them in the sources, so a new one is tested too.
 *
 *     test_barriers SOURCE... */
#include <regex.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "emulator/checking.h"
#include "gpu_ranks.h"
#include "support/numbers.h"

static const char SYNCHRONIZATION[] =
    "(__syncthreads|__syncwarp|barrier_sync|barrier_arrive|mbarrier_(wait|expect)|fence_proxy_async|"
    "cp_async_wait|tma_commit|tma_wait_read|wgmma_(fence|commit|wait<.>))\\(";

/* Whether a race shows depends on the order of the threads, which differs from round to round. */
enum { ROUNDS = 12 };

/* Hopper's backward has a form of its own at 256. There are tasks of one tile and of several, and more of
 * both than slots. */
static bool is_right(int capability, int64_t size) {
    problem p = PROBLEM(1, 270, 9);
    p.shape = (rsp_shape){2, 1, size, 8, RSP_F16}, p.lse_slack = 1e-5;
    checking_reset((checking_settings){.capability = capability});
    return is_right_on_gpus(p, ONE_GPU, attend_once);
}

/* In a process of its own, since a kernel without its barrier may reach anywhere. */
static bool passes_without(const char *path, int line, int rounds) {
    pid_t child = fork();
    if (child == 0) {
        if (line > 0 && !freopen("/dev/null", "w", stderr)) _exit(0);
        remove_synchronization(strrchr(path, '/'), line);
        for (int round = 0; round < rounds; round++)
            for (int size = 8; size <= 136; size += 128)
                if (!is_right(strstr(path, "/hopper") ? 90 : 80, size)) _exit(1);
        _exit(0);
    }
    int status = 0;
    return child < 0 || waitpid(child, &status, 0) != child || status == 0;
}

int main(int argc, char **argv) {
    regex_t pattern;
    if (regcomp(&pattern, SYNCHRONIZATION, REG_EXTENDED | REG_NOSUB) != 0) return 2;
    gpu_rank_options.backend = "cuda", checks_itself = false;
    int rounds = full_sweep() ? ROUNDS : 1, found = 0, unnoticed = 0;
    if (!passes_without("/hopper", 0, rounds) || !passes_without("/portable", 0, rounds)) return 1;
    for (int i = 1; i < argc; i++) {
        FILE *source = fopen(argv[i], "r");
        if (!source) return perror(argv[i]), 2;
        char text[256];
        for (int line = 1; fgets(text, sizeof text, source); line++) {
            if (regexec(&pattern, text, 0, NULL, 0) != 0) continue;
            found++;
            if (passes_without(argv[i], line, ROUNDS))
                unnoticed++, fprintf(stderr, "%s:%d is not missed:%s", argv[i], line, text);
        }
        fclose(source);
    }
    regfree(&pattern);
    printf("%d taken out, %d not missed\n", found, unnoticed);
    return unnoticed > 0 || found == 0;
}
