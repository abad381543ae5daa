/* Progress on a narrow terminal and in a file. */
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/log.h"

/* Half of a task that was last shown a minute ago, then a warning, with stderr at `fd`. */
static void report_to(int fd) {
    int saved = dup(STDERR_FILENO);
    dup2(fd, STDERR_FILENO);
    Progress progress = {"Loading", 8000000000, clock_seconds() - 60, clock_seconds() - 60};
    progress_show(&progress, 4000000000);
    log_warning("careful");
    progress_end(&progress);
    dup2(saved, STDERR_FILENO);
    close(saved), close(fd);
}

static const char *read_all(int fd) {
    static char text[1024];
    size_t size = 0;
    for (ssize_t got; (got = read(fd, text + size, sizeof text - 1 - size)) > 0;) size += (size_t)got;
    text[size] = '\0';
    close(fd);
    return text;
}

static const char *on_terminal(const char *kind) {
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    assert_true(master >= 0 && unlockpt(master) == 0);
    assert_int_equal(ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_row = 24, .ws_col = 42}), 0);
    setenv("TERM", kind, 1);
    report_to(open(ptsname(master), O_WRONLY | O_NOCTTY));
    return read_all(master);
}

static void a_bar_fits_the_terminal_and_makes_way_for_the_log(void **state) {
    (void)state;
    const char *text = on_terminal("xterm");
    assert_ptr_equal(strstr(text, "\rLoading [#####     ]  50% of 8.0 GB, 6"), text);
    assert_non_null(strstr(text, " s\033[K\r\033[KWARNING "));
}

static void assert_plain(const char *text) {
    assert_non_null(strstr(text, " Loading: 50% of 8.0 GB, 6"));
    assert_null(strchr(text, '\033'));
}

static void elsewhere_there_are_plain_lines(void **state) {
    (void)state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    report_to(ends[1]);
    assert_plain(read_all(ends[0]));
    assert_plain(on_terminal("dumb"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bar_fits_the_terminal_and_makes_way_for_the_log),
        cmocka_unit_test(elsewhere_there_are_plain_lines),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
