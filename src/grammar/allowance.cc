#include "grammar/allowance.h"

#include <malloc.h>

#include <cstdint>
#include <new>

constexpr int64_t ALLOWANCE_BYTES = 512 << 20;

/* Smaller blocks are counted but never refused, since code that may not throw takes such. */
constexpr size_t LEAST_REFUSED_BYTES = 1024;

static thread_local bool limited;
static thread_local int64_t held_bytes;

struct Exhausted : std::bad_alloc {
    const char *what() const noexcept override { return "it needs more than 512 MiB of memory; simplify it"; }
};

void start_allowance() {
    limited = true;
    held_bytes = 0;
}

/* The linker sends the program's own calls of operator new and the two operators delete here, and leaves
 * those of shared libraries alone (cmake/xgrammar.cmake). */
extern "C" {
void *__real__Znwm(size_t bytes);
void __real__ZdlPv(void *block);

void *__wrap__Znwm(size_t bytes) {
    if (!limited) return __real__Znwm(bytes);
    if (bytes >= LEAST_REFUSED_BYTES && held_bytes + static_cast<int64_t>(bytes) > ALLOWANCE_BYTES)
        throw Exhausted();
    void *block = __real__Znwm(bytes);
    held_bytes += static_cast<int64_t>(malloc_usable_size(block));
    return block;
}

void __wrap__ZdlPv(void *block) {
    if (limited) held_bytes -= static_cast<int64_t>(malloc_usable_size(block));
    __real__ZdlPv(block);
}

void __wrap__ZdlPvm(void *block, size_t) { __wrap__ZdlPv(block); }
}
