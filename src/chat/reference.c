#include "chat/reference.h"

#include <stdlib.h>
#include <string.h>

static const char *read_step(const char *at, Buffer *step) {
    buffer_truncate(step, 0);
    for (; *at && *at != '/'; at++) {
        if (*at == '~' && (at[1] == '0' || at[1] == '1')) {
            buffer_putc(step, *++at == '0' ? '~' : '/');
        } else if (*at == '%' && at[1] && at[2]) {
            buffer_putc(step, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else {
            buffer_putc(step, *at);
        }
    }
    return at;
}

const json_t *follow_reference(const json_t *root, const char *reference) {
    if (!reference || *reference++ != '#') return NULL;
    const json_t *node = root;
    Buffer step = {0};
    while (node && *reference == '/') {
        reference = read_step(reference + 1, &step);
        bool is_index = step.size && strspn(step.data, "0123456789") == step.size;
        node = json_is_array(node) && is_index ? json_array_get(node, strtoul(buffer_text(&step), NULL, 10))
                                               : json_object_get(node, buffer_text(&step));
    }
    buffer_free(&step);
    return *reference ? NULL : node;
}
