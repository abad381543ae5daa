#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void error_format(Error *error, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(error->message, sizeof error->message, format, args);
    va_end(args);
}

void error_prepend(Error *error, const char *format, ...) {
    Error context, cause = *error;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    error_format(error, "%s: %s", context.message, cause.message);
}

Error error_of_open(const char *path) {
    int cause = errno;
    char target[256];
    ssize_t size = cause == ENOENT ? readlink(path, target, sizeof target) : -1;
    Error why;
    if (size < 0)
        error_format(&why, "%s", strerror(cause));
    else
        error_format(&why,
                     "it links to %.*s, which is missing; a snapshot of the Hugging Face cache must be "
                     "mounted with its blobs, or copied with cp -rL",
                     (int)size, target);
    return why;
}

void check_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "nibble: internal error: %s is false (%s:%d)\n", condition, file, line);
    abort();
}
