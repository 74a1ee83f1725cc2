/* Reads the process's memory and cores from /proc, its control groups and its limits. */
#include "os/resources.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/integer.h"
#include "os/file.h"

#define PLENTY ((int64_t)1 << 60)

/* The number that follows `key` at the start of one of the file's lines. */
static int64_t read_number(const char *path, const char *key, int64_t unit, int64_t otherwise) {
    FILE *stream = fopen(path, "r");
    if (!stream) return otherwise;
    for (char line[256], *end; fgets(line, sizeof line, stream);) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        int64_t number = strtoll(line + strlen(key), &end, 10);
        if (end > line + strlen(key)) otherwise = rsp_min(number, PLENTY / unit) * unit;
        break;
    }
    fclose(stream);
    return otherwise;
}

int64_t system_resident_bytes(void) { return read_number("/proc/self/status", "VmRSS:", 1024, 0); }
int64_t system_peak_bytes(void) { return read_number("/proc/self/status", "VmHWM:", 1024, 0); }

typedef struct cgroup_version {
    const char *controller, *root, *limit, *used; /* `used` excludes the page cache */
} cgroup_version;

static const cgroup_version CGROUPS[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "anon "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "},
};

/* A group is bound by the limits of all groups above it. */
static int64_t cgroup_free_bytes(const cgroup_version *version, char *group) {
    int64_t least = PLENTY;
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        int64_t limit = read_number(PATH("%s%s/%s", version->root, group, version->limit), "", 1, PLENTY);
        int64_t used = read_number(PATH("%s%s/memory.stat", version->root, group), version->used, 1, 0);
        least = rsp_min(least, limit - used);
    }
    return least;
}

int64_t system_free_bytes(void) {
    int64_t least = read_number("/proc/meminfo", "MemAvailable:", 1024, PLENTY);
    FILE *groups = fopen("/proc/self/cgroup", "r");
    if (!groups) return least;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        for (const cgroup_version *version = CGROUPS; version < CGROUPS + RSP_COUNT(CGROUPS); version++) {
            char *found = strstr(line, version->controller);
            if (found)
                least = rsp_min(least, cgroup_free_bytes(version, found + strlen(version->controller)));
        }
    }
    fclose(groups);
    return least;
}

int64_t process_free_bytes(int64_t more_threads) {
    /* A thread reserves addresses for its stack and for a heap, and aligning to huge pages wastes some. */
    const struct {
        int resource;
        const char *used;
        int64_t per_thread;
    } limits[] = {{RLIMIT_AS, "VmSize:", 72 << 20}, {RLIMIT_DATA, "VmData:", 8 << 20}};
    int64_t least = PLENTY;
    for (int i = 0; i < RSP_COUNT(limits); i++) {
        struct rlimit limit;
        if (getrlimit(limits[i].resource, &limit) != 0 || limit.rlim_cur >= (rlim_t)PLENTY) continue;
        int64_t left = (int64_t)limit.rlim_cur - read_number("/proc/self/status", limits[i].used, 1024, 0) -
                       more_threads * limits[i].per_thread;
        least = rsp_min(least, rsp_max(left - left / 16 - (16 << 20), 0));
    }
    return least;
}

int system_available_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores)
                                                           : (int)sysconf(_SC_NPROCESSORS_ONLN);
}
