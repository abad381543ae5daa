/* Follows one request's bytes just far enough to learn its announced size, and to bound the lines between a
 * body's chunks. evhttp does not bound those, and searches one from its start after every read, which takes
 * time quadratic in its length. */
#pragma once

#include <event2/buffer.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_CHUNK_LINE_BYTES = 255 };

typedef enum { FRAMING_HEADERS, FRAMING_CHUNKS, FRAMING_DONE, FRAMING_TOO_LONG } FramingState;

/* Zeroed, it is at the start of a request. */
typedef struct {
    FramingState state;
    bool chunked;
    uint64_t announced_bytes; /* Content-Length */
    uint64_t data_bytes;      /* left of the current chunk */
    size_t line_bytes;
    char line[MAX_CHUNK_LINE_BYTES + 1];
} Framing;

/* Takes the last `added` bytes of `input`, and leaves them there. False once a line was too long. */
bool framing_follow(Framing *framing, struct evbuffer *input, size_t added);
