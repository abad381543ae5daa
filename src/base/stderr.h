/* Writing to stderr without depending on whoever reads it. Any thread, and a forked child too. */
#pragma once

#include <stdbool.h>

/* False if stderr did not take all of the text, which may have up to PIPE_BUF bytes. The first write that
 * finds it full waits a moment. Later ones do not, until one has succeeded. */
bool stderr_write(const char *text);
