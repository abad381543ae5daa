#include "jinja/run.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

enum { CHUNK_BYTES = 32 << 10 };

struct Chunk {
    Chunk *next;
    size_t used, size;
    _Alignas(8) char data[];
};

bool run_guarded(Run *run, void (*body)(Run *run, void *context), void *context) {
    if (setjmp(run->escape)) return false;
    body(run, context);
    return true;
}

void run_free(Run *run) {
    free(run->trust);
    run->trust = NULL;
    for (Chunk *next; run->chunks; run->chunks = next) {
        next = run->chunks->next;
        free(run->chunks);
    }
}

/* A message may quote part of a text, or be cut to fit; it stays UTF-8 all the same. */
void run_raise(Run *run, const char *text, size_t size) {
    Buffer message = {0};
    for (size_t at = 0; at < size && message.size < sizeof run->error->message * 3 / 4;) {
        uint32_t code;
        at += utf8_decode(text + at, size - at, &code);
        utf8_append(&message, code);
    }
    error_format(run->error, "%s", buffer_text(&message));
    buffer_free(&message);
    longjmp(run->escape, 1);
}

void run_fail(Run *run, const char *format, ...) {
    char text[sizeof run->error->message];
    int start = snprintf(text, sizeof text, "line %d: ", MAX(run->line, 1));
    va_list args;
    va_start(args, format);
    vsnprintf(text + start, sizeof text - (size_t)start, format, args);
    va_end(args);
    run_raise(run, text, strlen(text));
}

void *run_allocate(Run *run, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > MAX_MEMORY_BYTES - run->memory_bytes)
        run_fail(run, "the template needs more than %d MiB of memory", MAX_MEMORY_BYTES >> 20);
    bytes = ROUND_UP(bytes, 8);
    run->memory_bytes += bytes;
    Chunk *chunk = run->chunks;
    if (!chunk || bytes > chunk->size - chunk->used) {
        /* A large block gets a chunk of its own, behind the one being filled. */
        bool own = chunk && bytes > CHUNK_BYTES / 8;
        Chunk **link = own ? &chunk->next : &run->chunks;
        size_t room = own ? bytes : MAX(bytes, (size_t)CHUNK_BYTES);
        chunk = xmalloc(sizeof *chunk + room);
        *chunk = (Chunk){.next = *link, .size = room};
        *link = chunk;
    }
    chunk->used += bytes;
    return chunk->data + chunk->used - bytes;
}

void *run_copy(Run *run, const void *data, size_t bytes) {
    void *copy = run_allocate(run, bytes, 1);
    if (bytes) memcpy(copy, data, bytes);
    return copy;
}

static void need_output(Run *run, size_t size) {
    if (run->out->size + size > MAX_OUTPUT_BYTES)
        run_fail(run, "the template writes more than %d MiB", MAX_OUTPUT_BYTES >> 20);
}

void run_check_output(Run *run) { need_output(run, 0); }

void run_put(Run *run, const char *text, size_t size) {
    need_output(run, size);
    run_charge_bytes(run, size);
    buffer_append(run->out, text, size);
}

void run_puts(Run *run, const char *text) { run_put(run, text, strlen(text)); }

void run_put_code(Run *run, uint32_t code) {
    need_output(run, 4);
    run_charge(run, 1);
    utf8_append(run->out, code);
}
