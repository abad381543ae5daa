#include "base/buffer.h"

#include <errno.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include "base/memory.h"

void buffer_append(Buffer *buffer, const void *bytes, size_t size) {
    if (buffer->size + size >= buffer->capacity)
        RESERVE(buffer->data, buffer->capacity, buffer->size + size + 1);
    if (size) memcpy(buffer->data + buffer->size, bytes, size);
    buffer->size += size;
    buffer->data[buffer->size] = 0;
}

void buffer_puts(Buffer *buffer, const char *text) { buffer_append(buffer, text, strlen(text)); }

void buffer_putc(Buffer *buffer, char byte) { buffer_append(buffer, &byte, 1); }

void buffer_printf(Buffer *buffer, const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    CHECK(length >= 0);
    buffer_append(buffer, text, (size_t)length);
    free(text);
}

void buffer_truncate(Buffer *buffer, size_t size) {
    CHECK(size <= buffer->size);
    buffer->size = size;
    if (buffer->data) buffer->data[size] = 0;
}

void buffer_consume(Buffer *buffer, size_t size) {
    CHECK(size <= buffer->size);
    if (size) memmove(buffer->data, buffer->data + size, buffer->size - size);
    buffer_truncate(buffer, buffer->size - size);
}

const char *buffer_text(const Buffer *buffer) { return buffer->data ? buffer->data : ""; }

char *buffer_take(Buffer *buffer) {
    char *text = buffer->data ? buffer->data : xstrdup("");
    *buffer = (Buffer){0};
    return text;
}

void buffer_free(Buffer *buffer) {
    free(buffer->data);
    *buffer = (Buffer){0};
}

bool buffer_read_stream(Buffer *buffer, FILE *stream, const char *name, size_t limit, Error *error) {
    char block[65536];
    size_t size;
    do {
        size = fread(block, 1, sizeof block, stream);
        buffer_append(buffer, block, size);
    } while (size == sizeof block && buffer->size <= limit);
    return !ferror(stream) || error_set(error, "cannot read %s: %s", name, strerror(errno));
}

bool buffer_read_start(Buffer *buffer, const char *path, size_t limit, Error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) return error_set(error, "cannot open %s: %s", path, error_of_open(path).message);
    bool ok = buffer_read_stream(buffer, file, path, limit, error);
    fclose(file);
    return ok;
}

bool buffer_read_file(Buffer *buffer, const char *path, Error *error) {
    return buffer_read_start(buffer, path, SIZE_MAX, error);
}
