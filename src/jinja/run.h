/* One compilation or one rendering: its memory, its output, its limits and its way out.
 *
 * Everything is allocated from the run and freed with it, so a failure at any depth simply jumps back to
 * run_guarded, as an exception would in Python. */
#pragma once

#include <setjmp.h>
#include <stdint.h>

#include "jinja/jinja.h"

/* A fuzzer would spend its time on the inputs that reach a limit. */
#ifndef JINJA_LIMIT_DIVISOR
#define JINJA_LIMIT_DIVISOR 1
#endif

enum {
    MAX_SOURCE_BYTES = 1 << 20,
    MAX_OUTPUT_BYTES = (128 << 20) / JINJA_LIMIT_DIVISOR,
    MAX_MEMORY_BYTES = (512 << 20) / JINJA_LIMIT_DIVISOR,
    /* A step is a node evaluated, an item visited or a few bytes scanned. */
    MAX_STEPS = 200000000 / JINJA_LIMIT_DIVISOR,
    MAX_DEPTH = 1000, /* of syntax, calls and data together; it keeps the stack under 2 MiB */
};

typedef struct Chunk Chunk;

/* Set `out`, `error` and perhaps `trusted`, and zero the rest. */
typedef struct {
    Buffer *out; /* also a stack of text under construction: see text_since */
    Error *error;
    const TrustedString *trusted; /* sorted by trust_sort */
    size_t trusted_count;
    uint8_t *trust; /* of the first `trust_size` bytes of `out`; the others have none */
    size_t trust_size, trust_capacity;
    Chunk *chunks;
    size_t memory_bytes;
    uint64_t steps;
    int depth, line;
    jmp_buf escape;
} Run;

/* Calls `body`, and returns false if the run failed. */
bool run_guarded(Run *run, void (*body)(Run *run, void *context), void *context);
void run_free(Run *run);

/* run_fail puts the line before the message. run_raise reports the template's own words. */
__attribute__((noreturn)) void run_fail(Run *run, const char *format, ...) PRINTF_LIKE(2);
__attribute__((noreturn)) void run_raise(Run *run, const char *text, size_t size);

__attribute__((returns_nonnull)) void *run_allocate(Run *run, size_t count, size_t size); /* not cleared */
#define RUN_NEW(run, Type, ...) run_copy(run, &(Type){__VA_ARGS__}, sizeof(Type))
__attribute__((returns_nonnull)) void *run_copy(Run *run, const void *data, size_t bytes);

void run_put(Run *run, const char *text, size_t size);
void run_puts(Run *run, const char *text);
void run_put_code(Run *run, uint32_t code);
void run_check_output(Run *run); /* after writing to `out` directly */

static inline void run_charge(Run *run, size_t steps) {
    run->steps += steps;
    if (run->steps > MAX_STEPS) run_fail(run, "the template takes more than %d steps", MAX_STEPS);
}

/* For memcpy and its like. A loop over characters charges a step for each. */
static inline void run_charge_bytes(Run *run, size_t bytes) { run_charge(run, 1 + bytes / 32); }

static inline void run_enter(Run *run) {
    run_charge(run, 1);
    if (++run->depth > MAX_DEPTH) run_fail(run, "nested more than %d levels deep", MAX_DEPTH);
}

static inline void run_leave(Run *run) { run->depth--; }
