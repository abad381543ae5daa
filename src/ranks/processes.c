#include "ranks/processes.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/machine.h"
#include "base/memory.h"

#define RANK_VARIABLE "NIBBLE_LOCAL_RANK"

enum { LINK_FD = 3, KILL_SECONDS = 5, POLL_MICROSECONDS = 2000 };

/* Splits a file of /proc at its NULs. */
static char **read_strings(const char *path) {
    Buffer line = {0};
    Error unused;
    CHECK(buffer_read_file(&line, path, &unused));
    size_t count = 0;
    for (size_t i = 0; i < line.size; i++) count += !line.data[i];
    char **words = xcalloc(1, (count + 1) * sizeof *words + line.size);
    char *text = memcpy(words + count + 1, buffer_text(&line), line.size);
    for (size_t i = 0; i < count; i++, text += strlen(text) + 1) words[i] = text;
    buffer_free(&line);
    return words;
}

char **process_words(void) { return read_strings("/proc/self/cmdline"); }

/* getenv finds the first entry of a name, so these win. Other threads run, which rules out setenv. */
static char **environment_with(char *const *settings, size_t count, char *const *inherited) {
    size_t inherited_count = 0;
    while (inherited[inherited_count]) inherited_count++;
    char **environment = xcalloc(count + inherited_count + 1, sizeof *environment);
    memcpy(environment, settings, count * sizeof *settings);
    memcpy(environment + count, inherited, inherited_count * sizeof *inherited);
    return environment;
}

int process_local_rank(void) {
    const char *rank = getenv(RANK_VARIABLE);
    return rank ? (int)strtol(rank, NULL, 10) : 0;
}

pid_t child_start(int local_rank, int link, Error *error) {
    /* The parent has fetched the files, and the hub might by now name other ones. */
    char *settings[] = {xasprintf(RANK_VARIABLE "=%d", local_rank), "HF_HUB_OFFLINE=1"};
    char *path = machine_program_path(), **words = process_words();
    char **environment = environment_with(settings, COUNT_OF(settings), environ);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (link >= 0) posix_spawn_file_actions_adddup2(&actions, link, LINK_FD);
    pid_t child;
    int failure = posix_spawn(&child, path, &actions, NULL, words, environment);
    if (failure) error_format(error, "cannot start %s for another rank: %s", path, strerror(failure));
    posix_spawn_file_actions_destroy(&actions);
    free(environment);
    free(words);
    free(path);
    free(settings[0]);
    return failure ? -1 : child;
}

/* A terminal or a service manager signals all processes at once, and that is a clean stop, not a lost rank.
 */
int child_begin(void) {
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return LINK_FD;
}

void child_joined(void) { prctl(PR_SET_PDEATHSIG, 0); }

static bool ends_by(pid_t child, double deadline) {
    while (waitpid(child, NULL, WNOHANG) == 0) {
        if (clock_seconds() >= deadline) return false;
        usleep(POLL_MICROSECONDS);
    }
    return true;
}

void children_end(const pid_t *children, int count, double seconds) {
    double deadline = clock_seconds() + seconds;
    for (int i = 0; i < count; i++)
        if (children[i] > 0 && !ends_by(children[i], deadline)) kill(children[i], SIGKILL);
    for (int i = 0; i < count; i++)
        if (children[i] > 0) ends_by(children[i], deadline + KILL_SECONDS);
}

void process_restart(const char *variable, Error *error) {
    char *setting = xasprintf("%s=1", variable), *path = machine_program_path();
    char **words = process_words(), **original = read_strings("/proc/self/environ");
    char **environment = environment_with(&setting, 1, original);
    execve(path, words, environment);
    error_format(error, "cannot start %s again: %s", path, strerror(errno));
    free(environment);
    free(original);
    free(words);
    free(path);
    free(setting);
}
