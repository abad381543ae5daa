#include "base/machine.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"

/* Finds the first line of folder/name that starts with `prefix`, and keeps the rest of it. */
static bool read_line(const char *folder, const char *name, const char *prefix, char rest[PATH_MAX]) {
    char *path = xasprintf("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    if (!file) return false;
    size_t skip = strlen(prefix);
    bool found = false;
    while (!found && fgets(rest, PATH_MAX, file)) found = strncmp(rest, prefix, skip) == 0;
    (void)fclose(file);
    if (!found) return false;
    memmove(rest, rest + skip, strlen(rest + skip) + 1);
    rest[strcspn(rest, "\n")] = '\0';
    return true;
}

/* A file that holds "amount" or "amount period". No file, "max" and -1 all mean no limit. */
static double read_limit(const char *folder, const char *name, const char *prefix) {
    char line[PATH_MAX];
    if (!read_line(folder, name, prefix, line)) return INFINITY;
    char *end;
    double amount = strtod(line, &end);
    double period = strtod(end, NULL);
    if (amount <= 0) return INFINITY;
    return period > 0 ? amount / period : amount;
}

/* A limit, less the line of the group's memory.stat that starts with `used`, unless that is NULL. */
static double read_rest(const char *folder, const char *name, const char *used) {
    double limit = read_limit(folder, name, "");
    double taken = used && isfinite(limit) ? read_limit(folder, "memory.stat", used) : INFINITY;
    return isfinite(taken) ? fmax(limit - taken, 0) : limit;
}

/* The tightest of those from this process's version 2 group up to the top. */
static double group_limit(const char *root, const char *name, const char *used) {
    char group[PATH_MAX];
    if (!read_line(root, "proc/self/cgroup", "0::", group)) group[0] = '\0';
    double limit = INFINITY;
    for (;;) {
        char *folder = xasprintf("%s/sys/fs/cgroup%s", root, group);
        limit = fmin(limit, read_rest(folder, name, used));
        free(folder);
        char *slash = strrchr(group, '/');
        if (!slash) return limit;
        *slash = '\0';
    }
}

int machine_processors(const char *root) {
    cpu_set_t mask;
    bool has_mask = sched_getaffinity(0, sizeof mask, &mask) == 0;
    double count = has_mask ? CPU_COUNT(&mask) : (double)sysconf(_SC_NPROCESSORS_ONLN);
    count = fmin(count, group_limit(root, "cpu.max", NULL));
    double period = read_limit(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", ""); /* version 1 */
    if (isfinite(period))
        count = fmin(count, read_limit(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "") / period);
    /* Rounded down: threads that overrun a quota are all stopped for the rest of its period. */
    return MAX(1, (int)count);
}

size_t machine_available_bytes(const char *root) {
    double bytes = 1024 * read_limit(root, "proc/meminfo", "MemAvailable:");
    return isfinite(bytes) ? (size_t)bytes : 0;
}

size_t machine_free_bytes(const char *root) {
    double bytes = (double)machine_available_bytes(root);
    if (bytes == 0) bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    bytes = fmin(bytes, group_limit(root, "memory.max", "anon "));
    char *version_1 = xasprintf("%s/sys/fs/cgroup/memory", root);
    bytes = fmin(bytes, read_rest(version_1, "memory.limit_in_bytes", "total_rss "));
    free(version_1);
    return (size_t)bytes;
}

char *machine_program_path(void) {
    char *path = realpath("/proc/self/exe", NULL);
    return path ? path : xstrdup("/proc/self/exe"); /* the file was replaced, but this still runs it */
}
