#include "server/page/page.h"

#include <string.h>

#include "base/memory.h"

typedef struct {
    const char *path, *type, *text;
} File;

static const File FILES[] = {
#include "page_files.inc"
};

/* Only the server's own files load, and Trusted Types leave scripts no way to turn text into markup. */
static const char POLICY[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

static const File *find_file(const char *path) {
    for (const File *file = FILES; file < FILES + COUNT_OF(FILES); file++)
        if (strcmp(path, file->path) == 0) return file;
    return NULL;
}

bool page_has(const char *path) { return !*path || find_file(path); }

/* The page's links are relative, so that they hold behind any proxy. For that, a root path needs its slash.
 */
static void add_slash(Exchange *exchange) {
    const char *last = strrchr(exchange_path(exchange), '/');
    char *location = xasprintf(".%s/", last ? last : "");
    exchange_add_header(exchange, "Location", location);
    free(location);
    exchange_reply(exchange, 307, &(Buffer){0});
}

void page_send(Exchange *exchange, const char *path) {
    const File *file = find_file(path);
    if (!file) {
        add_slash(exchange);
        return;
    }
    exchange_add_header(exchange, "Content-Type", file->type);
    exchange_add_header(exchange, "Content-Security-Policy", POLICY);
    exchange_add_header(exchange, "X-Content-Type-Options", "nosniff");
    exchange_add_header(exchange, "Cache-Control", "no-cache");
    if (strcmp(path, "/") != 0) exchange_omit_from_log(exchange);
    Buffer body = {0};
    buffer_puts(&body, file->text);
    exchange_reply(exchange, 200, &body);
}
