#include "cli/chat/editor.h"

#include <dlfcn.h>
#include <locale.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"

enum { PASTE_GAP_MILLISECONDS = 20 };

/* Opened here, so that a server neither needs nor loads it. */
Editor editor_open(void) {
    Editor editor = {.terminal = isatty(STDIN_FILENO) && isatty(STDOUT_FILENO)};
    if (!editor.terminal) return editor;
    setvbuf(stdin, NULL, _IONBF, 0); /* or poll would miss pasted lines */
    setlocale(LC_CTYPE, "C.UTF-8");  /* as messages are, whatever the environment says */
    void *library = dlopen("libedit.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        log_warning("Line editing needs libedit; install the libedit2 package");
        return editor;
    }
    editor.readline = dlsym(library, "readline");
    editor.add_history = dlsym(library, "add_history");
    int (*bind_key)(int key, void *action) = dlsym(library, "rl_bind_key");
    CHECK(editor.readline && editor.add_history && bind_key);
    bind_key('\t', dlsym(library, "rl_insert")); /* pasted code keeps its tabs */
    return editor;
}

static char *read_line(const Editor *editor, const char *prompt) {
    if (editor->readline) {
        char *line = editor->readline(prompt);
        if (line && *line) editor->add_history(line);
        return line;
    }
    if (editor->terminal) fputs(prompt, stdout), fflush(stdout);
    char *line = NULL;
    size_t capacity = 0;
    ssize_t size = getline(&line, &capacity, stdin);
    if (size < 0) {
        clearerr(stdin);
        free(line);
        return NULL;
    }
    while (size > 0 && strchr("\r\n", line[size - 1])) line[--size] = '\0';
    return line;
}

static bool more_is_pasted(const Editor *editor) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return editor->terminal && poll(&input, 1, PASTE_GAP_MILLISECONDS) > 0;
}

char *editor_read(const Editor *editor) {
    Buffer message = {0};
    for (char *line; (line = read_line(editor, message.size ? "  " : "> "));) {
        size_t size = strlen(line);
        bool goes_on = size > 0 && line[size - 1] == '\\';
        buffer_append(&message, line, size - goes_on);
        free(line);
        if (!goes_on && !more_is_pasted(editor)) return buffer_take(&message);
        buffer_putc(&message, '\n');
    }
    buffer_free(&message);
    return NULL;
}
