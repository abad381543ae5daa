/* Messages over a stream socket, without ever blocking. Ranks run the same build, so numbers go as they lie
 * in memory. One thread at a time. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

typedef struct {
    int fd;
    Buffer in, out; /* queues of messages, of which the last or the first may be partial */
} Wire;

void message_put(Buffer *queue, uint32_t kind, const void *body, size_t bytes);
bool message_take(Buffer *queue, uint32_t *kind, Buffer *body); /* false unless a whole one is there */

/* Writes what the socket takes. A broken connection is left for wire_read to find, after the peer's last
 * words. */
void wire_write(Wire *wire);
bool wire_read(Wire *wire); /* false once the connection has ended */
void wire_close(Wire *wire);
