#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

void check_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "nibble: internal error: %s is false (%s:%d)\n", condition, file, line);
    abort();
}
