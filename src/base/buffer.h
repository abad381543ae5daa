/* A growing run of bytes. A zeroed Buffer is empty. Once anything was added, a NUL follows the bytes. */
#pragma once

#include <stddef.h>
#include <stdio.h>

#include "base/error.h"

typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

void buffer_append(Buffer *buffer, const void *bytes, size_t size);
void buffer_puts(Buffer *buffer, const char *text);
void buffer_putc(Buffer *buffer, char byte);
void buffer_printf(Buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
void buffer_truncate(Buffer *buffer, size_t size); /* keeps the first `size` bytes */
void buffer_consume(Buffer *buffer, size_t size);  /* drops the first `size` bytes */
const char *buffer_text(const Buffer *buffer);     /* never NULL */
char *buffer_take(Buffer *buffer);                 /* the caller frees it; the buffer is left empty */
void buffer_free(Buffer *buffer);

/* Appends a whole file. The message names the path. */
bool buffer_read_file(Buffer *buffer, const char *path, Error *error);

/* The same, but they stop soon after the buffer has more than `limit` bytes. */
bool buffer_read_start(Buffer *buffer, const char *path, size_t limit, Error *error);
bool buffer_read_stream(Buffer *buffer, FILE *stream, const char *name, size_t limit, Error *error);
