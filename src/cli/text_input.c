#include "cli/text_input.h"

#include <stdio.h>
#include <string.h>

#include "base/json.h"

static void drop_returns(Buffer *text) {
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n') text->data[kept++] = text->data[i];
    buffer_truncate(text, kept);
}

bool text_input_read(Buffer *text, const char *path, Error *error) {
    size_t limit = (size_t)TEXT_INPUT_MAX_MIB << 20;
    bool piped = strcmp(path, "-") == 0;
    const char *name = piped ? "the input" : path;
    if (!(piped ? buffer_read_stream(text, stdin, name, limit, error)
                : buffer_read_start(text, path, limit, error)))
        return false;
    if (text->size > limit)
        return error_set(error, "%s has more than %d MiB; give a part of it", name, TEXT_INPUT_MAX_MIB);
    if (!json_check_source(text, name, error)) return false;
    if (memchr(buffer_text(text), '\0', text->size))
        return error_set(error, "%s has NUL bytes, as UTF-16 and binary files do; save it as UTF-8 text",
                         name);
    drop_returns(text);
    return true;
}
