#include "server/http/framing.h"

#include <string.h>

#include "base/memory.h"

/* Reads the line as evhttp will, but takes any transfer encoding for chunks. */
static void end_line(Framing *framing) {
    static const char encoding[] = "Transfer-Encoding", length[] = "Content-Length:";
    char *line = framing->line;
    size_t size = framing->line_bytes;
    line[size - (size && line[size - 1] == '\r')] = 0;
    framing->line_bytes = 0;
    if (framing->state == FRAMING_HEADERS) {
        framing->chunked |= strncasecmp(line, encoding, strlen(encoding)) == 0;
        if (strncasecmp(line, length, strlen(length)) == 0)
            framing->announced_bytes = strtoull(line + strlen(length), NULL, 10);
        if (!*line) framing->state = framing->chunked ? FRAMING_CHUNKS : FRAMING_DONE;
    } else if (*line) {
        framing->data_bytes = strtoull(line, NULL, 16);
        if (!framing->data_bytes) framing->state = FRAMING_DONE; /* trailers count as headers */
    }
}

/* Stops after a line's end. Returns the bytes taken. */
static size_t follow_line(Framing *framing, struct evbuffer *input, size_t at) {
    char bytes[MAX_CHUNK_LINE_BYTES];
    struct evbuffer_ptr place;
    CHECK(evbuffer_ptr_set(input, &place, at, EVBUFFER_PTR_SET) == 0);
    ev_ssize_t count = evbuffer_copyout_from(input, &place, bytes, sizeof bytes);
    CHECK(count > 0);
    const char *end = memchr(bytes, '\n', (size_t)count);
    size_t size = (size_t)(end ? end - bytes : count);
    size_t kept = MIN(size, MAX_CHUNK_LINE_BYTES - framing->line_bytes);
    memcpy(framing->line + framing->line_bytes, bytes, kept);
    framing->line_bytes += kept;
    if (kept < size && framing->state == FRAMING_CHUNKS)
        framing->state = FRAMING_TOO_LONG;
    else if (end)
        end_line(framing);
    return size + (end != NULL);
}

bool framing_follow(Framing *framing, struct evbuffer *input, size_t added) {
    size_t size = evbuffer_get_length(input);
    for (size_t at = size - added; at < size && framing->state < FRAMING_DONE;) {
        size_t skipped = MIN(framing->data_bytes, size - at);
        framing->data_bytes -= skipped;
        at += skipped ? skipped : follow_line(framing, input, at);
    }
    return framing->state != FRAMING_TOO_LONG;
}
