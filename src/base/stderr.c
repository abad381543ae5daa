#include "base/stderr.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PATIENCE_MILLISECONDS = 50 };

static atomic_bool stalled, mid_line;

/* O_NONBLOCK on stderr itself would reach every process that shares it, the shell included, so a pipe or a
 * terminal is opened anew. Where that is forbidden, polling first leaves only a small chance of blocking. */
static int open_unblocked(mode_t type) {
    if (!S_ISFIFO(type) && !isatty(STDERR_FILENO)) return STDERR_FILENO;
    int fd = open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    return fd >= 0 ? fd : STDERR_FILENO;
}

static bool write_all(int fd, mode_t type, const char *text) {
    for (size_t left = strlen(text); left > 0;) {
        int ready = poll(&(struct pollfd){fd, POLLOUT, 0}, 1, stalled ? 0 : PATIENCE_MILLISECONDS);
        if (ready < 0 && errno == EINTR) continue;
        if (ready <= 0) return false;
        ssize_t written = S_ISSOCK(type) ? send(fd, text, left, MSG_DONTWAIT) : write(fd, text, left);
        if (written <= 0) return false;
        text += written;
        left -= (size_t)written;
        mid_line = left > 0;
    }
    return true;
}

bool stderr_write(const char *text) {
    int saved_errno = errno;
    struct stat status = {0};
    fstat(STDERR_FILENO, &status);
    int fd = open_unblocked(status.st_mode);
    bool written = (!mid_line || write_all(fd, status.st_mode, "\n")) && write_all(fd, status.st_mode, text);
    if (fd != STDERR_FILENO) close(fd);
    stalled = !written;
    errno = saved_errno;
    return written;
}
