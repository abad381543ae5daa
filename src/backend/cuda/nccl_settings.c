#include "backend/cuda/nccl_settings.h"

#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/memory.h"

/* NCCL takes all of a line up to its first equals sign as the name. */
static bool file_sets(const char *path, const char *name) {
    Buffer lines = {0};
    buffer_putc(&lines, '\n');
    char *line_start = xasprintf("\n%s=", name);
    bool found = buffer_read_file(&lines, path, &(Error){0}) && strstr(lines.data, line_start);
    free(line_start);
    buffer_free(&lines);
    return found;
}

/* NCCL asks the user database for the home folder, and not HOME. */
static bool users_file_sets(const char *name) {
    const char *chosen = getenv("NCCL_CONF_FILE");
    if (chosen && *chosen) return file_sets(chosen, name);
    const struct passwd *user = getpwuid(getuid());
    if (!user) return false;
    char *path = xasprintf("%s/.nccl.conf", user->pw_dir);
    bool found = file_sets(path, name);
    free(path);
    return found;
}

bool nccl_variable_is_set(const char *name) {
    return getenv(name) || users_file_sets(name) || file_sets("/etc/nccl.conf", name);
}
