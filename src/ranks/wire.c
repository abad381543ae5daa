#include "ranks/wire.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    uint32_t kind, bytes;
} Header;

void message_put(Buffer *queue, uint32_t kind, const void *body, size_t bytes) {
    CHECK(bytes <= UINT32_MAX);
    buffer_append(queue, &(Header){kind, (uint32_t)bytes}, sizeof(Header));
    if (bytes) buffer_append(queue, body, bytes);
}

bool message_take(Buffer *queue, uint32_t *kind, Buffer *body) {
    Header header;
    if (queue->size < sizeof header) return false;
    memcpy(&header, queue->data, sizeof header);
    if (queue->size - sizeof header < header.bytes) return false;
    *kind = header.kind;
    buffer_truncate(body, 0);
    buffer_append(body, queue->data + sizeof header, header.bytes);
    buffer_consume(queue, sizeof header + header.bytes);
    return true;
}

void wire_write(Wire *wire) {
    if (!wire->out.size) return;
    ssize_t sent = send(wire->fd, wire->out.data, wire->out.size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0)
        buffer_consume(&wire->out, (size_t)sent);
    else if (errno != EAGAIN && errno != EINTR)
        buffer_truncate(&wire->out, 0);
}

bool wire_read(Wire *wire) {
    char bytes[1 << 16];
    ssize_t count = recv(wire->fd, bytes, sizeof bytes, MSG_DONTWAIT);
    if (count > 0) buffer_append(&wire->in, bytes, (size_t)count);
    return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

void wire_close(Wire *wire) {
    close(wire->fd);
    buffer_free(&wire->in);
    buffer_free(&wire->out);
}
