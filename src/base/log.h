/* The log on stderr, and the progress bar that its lines must clear. One line per call, from any thread.
 * Control characters are escaped, so that users' text cannot forge a line or drive the terminal. A reader
 * that has stopped holds up nobody: lines are then dropped, and the next one that gets through says how many.
 */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

typedef enum { LOG_LEVEL_DEBUG, LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR } LogLevel;

void log_line(LogLevel level, const char *format, ...) PRINTF_LIKE(2);

/* Leaves out lines below this level from now on; progress counts as information. The level never falls again.
 * Before any thread starts. */
void log_raise_level(LogLevel level);

/* Adds the lines below information, unless the level was raised. Before any thread starts. */
void log_enable_debug(void);

bool log_shows(LogLevel level);

/* For a process whose parent tells the rest. */
static inline void log_only_trouble(void) { log_raise_level(LOG_LEVEL_WARNING); }

/* Lines that stderr has not taken, since the start. */
uint64_t log_dropped_lines(void);

#define log_debug(...) log_line(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

/* Appends `text` with its control characters spelled out, but for the ASCII ones in `kept`. Bytes that are
 * not UTF-8 count as such, and so do Unicode's line separators and overrides of direction. */
void append_printable(Buffer *out, const char *text, const char *kept);

/* Whether the descriptor is a terminal that understands escape sequences. */
bool is_rich_terminal(int fd);

/* A progress bar on a terminal, and a line every few seconds elsewhere. One thread at a time.
 * Set `label`, a constant, and `total_bytes`, and zero the rest. */
typedef struct {
    const char *label;
    uint64_t total_bytes;
    double started_at, shown_at;
} Progress;

void progress_show(Progress *progress, uint64_t done_bytes);
void progress_end(Progress *progress);
