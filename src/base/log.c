#include "base/log.h"

#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/stderr.h"
#include "base/utf8.h"

static bool is_unicode_control(uint32_t code) {
    return (code >= 0x80 && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

void append_printable(Buffer *out, const char *text, const char *kept) {
    for (const char *end = text + strlen(text); text < end;) {
        size_t size = 0;
        while (text[size] >= ' ' && text[size] <= '~') size++;
        uint32_t code = ' ';
        if (!size) size = utf8_decode(text, (size_t)(end - text), &code);
        if (is_unicode_control(code))
            buffer_printf(out, "\\u%04x", code);
        else if (utf8_is_broken(text, size, code) || ((code < ' ' || code == 0x7F) && !strchr(kept, *text)))
            for (size_t i = 0; i < size; i++) buffer_printf(out, "\\x%02x", (unsigned char)text[i]);
        else
            buffer_append(out, text, size);
        text += size;
    }
}

bool is_rich_terminal(int fd) {
    const char *kind = getenv("TERM");
    return isatty(fd) && !(kind && strcmp(kind, "dumb") == 0);
}

#define CLEAR_LINE "\r\033[K"

static LogLevel least_level = LOG_LEVEL_INFO;
static atomic_bool bar_is_up;
static atomic_uint_least64_t dropped_lines, unreported_lines;

void log_raise_level(LogLevel level) { least_level = MAX(least_level, level); }

void log_enable_debug(void) {
    if (least_level == LOG_LEVEL_INFO) least_level = LOG_LEVEL_DEBUG;
}

bool log_shows(LogLevel level) { return level >= least_level; }

uint64_t log_dropped_lines(void) { return dropped_lines; }

static bool write_line(LogLevel level, const char *text) {
    static const char *const names[] = {"DEBUG", "INFO", "WARNING", "ERROR"};
    char stamp[32];
    time_t now = time(NULL);
    struct tm parts;
    strftime(stamp, sizeof stamp, "%m-%d %H:%M:%S", localtime_r(&now, &parts));
    Buffer line = {0};
    if (atomic_exchange(&bar_is_up, false)) buffer_puts(&line, CLEAR_LINE);
    buffer_printf(&line, "%s %s ", names[level], stamp);
    append_printable(&line, text, "");
    buffer_truncate(&line, MIN(line.size, PIPE_BUF - 1));
    buffer_putc(&line, '\n');
    bool written = stderr_write(line.data);
    buffer_free(&line);
    return written;
}

static void report_dropped_lines(void) {
    uint64_t count = atomic_exchange(&unreported_lines, 0);
    if (!count) return;
    char text[96];
    snprintf(text, sizeof text, "%" PRIu64 " lines were dropped, as the log was not being read", count);
    if (!write_line(LOG_LEVEL_WARNING, text)) unreported_lines += count;
}

void log_line(LogLevel level, const char *format, ...) {
    if (!log_shows(level)) return;
    char text[PIPE_BUF];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);

    report_dropped_lines();
    if (write_line(level, text)) return;
    dropped_lines++;
    unreported_lines++;
}

/* A line that wrapped could not be drawn over. */
static void draw_bar(const char *label, double share, const char *figures) {
    enum { WIDEST_BAR = 30, USUAL_COLUMNS = 80 };
    struct winsize window = {0};
    int columns =
        ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col : USUAL_COLUMNS;
    int width = MIN(WIDEST_BAR, columns - (int)(strlen(label) + strlen(" [] ") + strlen(figures)) - 1);
    Buffer line = {0};
    buffer_printf(&line, "%s [", label);
    for (int i = 0; i < width; i++) buffer_putc(&line, i < share * width ? '#' : ' ');
    buffer_printf(&line, "] %s", figures);
    char *drawn = xasprintf("\r%.*s\033[K", columns - 1, line.data);
    stderr_write(drawn);
    free(drawn);
    bar_is_up = true;
    buffer_free(&line);
}

void progress_show(Progress *progress, uint64_t done_bytes) {
    double now = clock_seconds();
    if (progress->started_at == 0) progress->started_at = progress->shown_at = now;
    if (!log_shows(LOG_LEVEL_INFO) || now - progress->shown_at < 0.1) return;
    bool terminal = is_rich_terminal(STDERR_FILENO);
    if (!terminal && now - progress->shown_at < 5) return;
    progress->shown_at = now;

    double total = (double)progress->total_bytes,
           share = (double)done_bytes < total ? (double)done_bytes / total : 1;
    char figures[64];
    snprintf(figures, sizeof figures,
             total < 1e9 ? "%3.0f%% of %.0f MB, %.0f s" : "%3.0f%% of %.1f GB, %.0f s", 100 * share,
             total / (total < 1e9 ? 1e6 : 1e9), now - progress->started_at);
    if (terminal)
        draw_bar(progress->label, share, figures);
    else
        log_info("%s: %s", progress->label, figures + strspn(figures, " "));
}

void progress_end(Progress *progress) {
    if (atomic_exchange(&bar_is_up, false)) stderr_write(CLEAR_LINE);
    progress->started_at = 0;
}
