/* The page at `/`: the files of files/, which cmake/page.cmake puts into the binary. They are the same on
 * every server and hold no data, so they need no key. The event thread's. */
#pragma once

#include "server/http/http.h"

/* Whether the path, below any root path, is that of the page or of one of its files. */
bool page_has(const char *path);

/* Answers a GET or a HEAD of such a path. */
void page_send(Exchange *exchange, const char *path);
