/* Two kinds of failure. Bad input fills the caller's Error and returns false or NULL; a broken invariant
 * aborts through CHECK, in release builds too. */
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, format_index + 1)))

typedef struct {
    char message[1024]; /* what was found, what was expected and what to do; cut to fit */
} Error;

void error_format(Error *error, const char *format, ...) PRINTF_LIKE(2);
void error_prepend(Error *error, const char *format, ...) PRINTF_LIKE(2);

/* Both are false, for `return error_set(...)`. error_wrap puts "<text>: " before the message. */
#define error_set(...) (error_format(__VA_ARGS__), false)
#define error_wrap(...) (error_prepend(__VA_ARGS__), false)

/* Why `path` just failed to open: errno's text, or more if it is a link that leads nowhere. */
Error error_of_open(const char *path);

__attribute__((noreturn)) void check_failed(const char *condition, const char *file, int line);

#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
