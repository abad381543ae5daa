#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"

static void append_escaped(Buffer *line, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (at[0] == 0xC2 && at[1] >= 0x80 && at[1] < 0xA0)
            buffer_printf(line, "\\u%04x", *++at);
        else if (*at < 0x20 || *at == 0x7F)
            buffer_printf(line, "\\x%02x", *at);
        else
            buffer_putc(line, (char)*at);
    }
}

static bool only_trouble;

void log_only_trouble(void) { only_trouble = true; }

void log_line(LogLevel level, const char *format, ...) {
    static const char *const names[] = {"INFO", "WARNING", "ERROR"};
    if (only_trouble && level == LOG_LEVEL_INFO) return;
    char text[4096], stamp[32];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);

    time_t now = time(NULL);
    struct tm parts;
    strftime(stamp, sizeof stamp, "%m-%d %H:%M:%S", localtime_r(&now, &parts));
    Buffer line = {0};
    buffer_printf(&line, "%s %s ", names[level], stamp);
    append_escaped(&line, text);
    buffer_putc(&line, '\n');
    fputs(line.data, stderr);
    buffer_free(&line);
}

void progress_show(Progress *progress, uint64_t done_bytes) {
    enum { WIDTH = 30 };
    if (only_trouble) return;
    bool terminal = isatty(STDERR_FILENO);
    double now = clock_seconds();
    if (progress->shown_at == 0) progress->shown_at = now;
    if (now - progress->shown_at < (terminal ? 0.1 : 5)) return;
    progress->shown_at = now;

    double share =
        done_bytes < progress->total_bytes ? (double)done_bytes / (double)progress->total_bytes : 1;
    double total_mb = (double)progress->total_bytes / 1e6;
    if (!terminal) {
        log_info("%s: %.0f%% of %.0f MB", progress->label, 100 * share, total_mb);
        return;
    }
    Buffer line = {0};
    buffer_putc(&line, '\r');
    append_escaped(&line, progress->label);
    buffer_puts(&line, " [");
    for (int i = 0; i < WIDTH; i++) buffer_putc(&line, i < share * WIDTH ? '#' : ' ');
    buffer_printf(&line, "] %3.0f%% of %.0f MB\033[K", 100 * share, total_mb);
    fputs(line.data, stderr);
    buffer_free(&line);
}

void progress_end(Progress *progress) {
    if (progress->shown_at != 0 && isatty(STDERR_FILENO)) fputs("\r\033[K", stderr);
    progress->shown_at = 0;
}
