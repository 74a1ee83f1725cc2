/* Preloaded into the program, this makes one rank go wrong at one of its allocations.
 * FAULT="KIND RANK N" picks the Nth. The rank then gets no memory (`fail`), blocks for ever (`block`), is
 * stopped or killed (`stop`, `kill`), or computes for over three seconds (`slow`). With `thread`, its
 * Nth thread does not start, and the wait for the other ranks that follows is shortened. With `file`, it is
 * killed before its Nth mkdir, rename, remove or fsync. With `receive`, its Nth MPI_Irecv fails. A fourth
 * word is a number of seconds for which the launcher then stands still, as on a busy machine. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

void *__libc_memalign(size_t alignment, size_t bytes);
void *__libc_realloc(void *memory, size_t bytes);

typedef uintptr_t handle; /* an int in MPICH, and a pointer in Open MPI */
enum { MPI_ERR_COUNT = 2 };
int MPI_Abort(handle communicator, int code);
int MPI_Irecv(void *data, int count, handle type, int peer, int tag, handle communicator, void *request);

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

typedef enum call { ALLOCATION, THREAD, FILE_CHANGE, RECEIVE } call;

static call counted_by(const char *fault) {
    if (strstr(fault, "receive")) return RECEIVE;
    return strstr(fault, "thread") ? THREAD : strstr(fault, "file") ? FILE_CHANGE : ALLOCATION;
}

static void hold_launcher(long seconds) {
    pid_t launcher = getppid();
    kill(launcher, SIGSTOP);
    if (fork() != 0) return;
    nanosleep(&(struct timespec){seconds, 0}, NULL);
    _exit(kill(launcher, SIGCONT));
}

/* Returns whether this call is to fail. */
static bool strike(void *caller, call kind) {
    static atomic_long count;
    const char *fault = getenv("FAULT");
    if (!fault || kind != counted_by(fault) || !is_in_program(caller)) return false;
    char *rest;
    long rank = strtol(strchr(fault, ' '), &rest, 10), number = strtol(rest, &rest, 10);
    if (rank != own_rank() || ++count != number) return false;
    fputs("the fault strikes\n", stderr);
    if (*rest) hold_launcher(strtol(rest, NULL, 10));
    while (strstr(fault, "block")) pause();
    if (strstr(fault, "stop")) raise(SIGSTOP);
    if (strstr(fault, "kill") || kind == FILE_CHANGE) raise(SIGKILL);
    for (time_t end = time(NULL) + 4; strstr(fault, "slow") && time(NULL) < end;) continue;
    return kind == THREAD || kind == RECEIVE || strstr(fault, "fail");
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc has reserved ones
int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    *memory = strike(__builtin_return_address(0), ALLOCATION) ? NULL : __libc_memalign(alignment, bytes);
    return *memory ? 0 : ENOMEM;
}

void *realloc(void *memory, size_t bytes) {
    return strike(__builtin_return_address(0), ALLOCATION) ? NULL : __libc_realloc(memory, bytes);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                   void *argument) {
    __typeof__(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
    return strike(__builtin_return_address(0), THREAD) ? EAGAIN : real(thread, attributes, body, argument);
}

int usleep(useconds_t microseconds) {
    const char *fault = getenv("FAULT");
    int64_t nanoseconds = (int64_t)microseconds * (fault && counted_by(fault) == THREAD ? 10 : 1000);
    return nanosleep(&(struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000}, NULL);
}

int MPI_Irecv(void *data, int count, handle type, int peer, int tag, handle communicator, void *request) {
    __typeof__(MPI_Irecv) *real = dlsym(RTLD_NEXT, "MPI_Irecv");
    if (strike(__builtin_return_address(0), RECEIVE)) return MPI_ERR_COUNT;
    return real(data, count, type, peer, tag, communicator, request);
}

/* A launcher may lose the messages that it has not read by now. Here it always does. */
int MPI_Abort(handle communicator, int code) {
    char unread[4096];
    int messages = open("/proc/self/fd/2", O_RDONLY | O_NONBLOCK);
    while (read(messages, unread, sizeof unread) > 0) continue;
    return ((__typeof__(MPI_Abort) *)dlsym(RTLD_NEXT, "MPI_Abort"))(communicator, code);
}

#define CHANGE_FILE(name, ...)                         \
    (strike(__builtin_return_address(0), FILE_CHANGE), \
     ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))(__VA_ARGS__))

int mkdir(const char *path, mode_t mode) { return CHANGE_FILE(mkdir, path, mode); }
int rename(const char *from, const char *to) { return CHANGE_FILE(rename, from, to); }
int remove(const char *path) { return CHANGE_FILE(remove, path); }
int fsync(int descriptor) { return CHANGE_FILE(fsync, descriptor); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
