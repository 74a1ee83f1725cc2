/* Preloaded into the program, this makes one rank go wrong at one of its allocations.
 * FAULT="KIND RANK N" picks the Nth. The rank then gets no memory (`fail`), blocks for ever (`block`), is
 * stopped or killed (`stop`, `kill`), or computes for over three seconds (`slow`). With `thread`, its
 * Nth thread does not start. */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <time.h>
#include <unistd.h>

void *__libc_memalign(size_t alignment, size_t bytes);
void *__libc_realloc(void *memory, size_t bytes);

static long own_rank(void) {
    char name[16] = "";
    const char *launched =
        getenv("OMPI_COMM_WORLD_RANK") ? getenv("OMPI_COMM_WORLD_RANK") : getenv("PMI_RANK");
    pthread_getname_np(pthread_self(), name, sizeof name);
    return strtol(launched ? launched : name + strcspn(name, "0123456789"), NULL, 10);
}

static bool is_in_program(void *address) {
    Dl_info caller, program;
    void *entry = (void *)getauxval(AT_ENTRY); // NOLINT(performance-no-int-to-ptr)
    return dladdr(address, &caller) && dladdr(entry, &program) && caller.dli_fbase == program.dli_fbase;
}

/* Returns whether this call is to fail. */
static bool strike(void *caller, bool of_thread) {
    static atomic_long count;
    const char *fault = getenv("FAULT");
    if (!fault || of_thread != (fault[0] == 't') || !is_in_program(caller)) return false;
    char *rest;
    long rank = strtol(strchr(fault, ' '), &rest, 10), number = strtol(rest, NULL, 10);
    if (rank != own_rank() || ++count != number) return false;
    fputs("the fault strikes\n", stderr);
    while (strstr(fault, "block")) pause();
    if (strstr(fault, "stop")) raise(SIGSTOP);
    if (strstr(fault, "kill")) raise(SIGKILL);
    for (time_t end = time(NULL) + 4; strstr(fault, "slow") && time(NULL) < end;) continue;
    return of_thread || strstr(fault, "fail");
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc has reserved ones
int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    *memory = strike(__builtin_return_address(0), false) ? NULL : __libc_memalign(alignment, bytes);
    return *memory ? 0 : ENOMEM;
}

void *realloc(void *memory, size_t bytes) {
    return strike(__builtin_return_address(0), false) ? NULL : __libc_realloc(memory, bytes);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                   void *argument) {
    __typeof__(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
    return strike(__builtin_return_address(0), true) ? EAGAIN : real(thread, attributes, body, argument);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
