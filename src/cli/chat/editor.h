/* Reads a user's messages from a terminal, with line editing and history unless the output is piped. Main
 * thread only. */
#pragma once

#include <stdbool.h>

typedef struct {
    bool terminal;
    char *(*readline)(const char *prompt); /* libedit's, or NULL */
    int (*add_history)(const char *line);
} Editor;

Editor editor_open(void);

/* The caller frees it. NULL at the end of the input, or after a signal. A line that ends in a backslash goes
 * on in the next, and lines that are pasted together stay together. */
char *editor_read(const Editor *editor);
