/* Follows each byte's trust from the strings that a template reads to its output.
 *
 * Most strings have one trust throughout, which is `Value.trust`. One with several has a byte of trust for
 * each of its bytes, a power of two further on in memory, and `Value.trust` is that power. So a part of a
 * string keeps its trust at no cost. What is written by any other way than run_put_text has TRUST_NONE. */
#include "base/memory.h"
#include "jinja/value.h"

enum { LEAST_POWER = TRUST_FULL + 1 };

static bool is_mixed(Value text) { return text.trust >= LEAST_POWER; }

static const uint8_t *trust_bytes(Value text) {
    return (const uint8_t *)text.text + ((size_t)1 << text.trust);
}

uint8_t trust_power(size_t bytes) {
    uint8_t power = LEAST_POWER;
    while ((size_t)1 << power < bytes) power++;
    return power;
}

bool trust_is_same(Value a, Value b) { return !is_mixed(a) && a.trust == b.trust; }

void trust_copy(uint8_t *to, Value text) {
    if (is_mixed(text))
        memcpy(to, trust_bytes(text), text.size);
    else
        memset(to, text.trust, text.size);
}

Trust trust_least(Value text) {
    if (!is_mixed(text)) return text.trust;
    uint8_t least = TRUST_FULL;
    for (size_t at = 0; at < text.size; at++) least = MIN(least, trust_bytes(text)[at]);
    return least;
}

static int compare_strings(const void *a, const void *b) {
    uintptr_t left = (uintptr_t)((const TrustedString *)a)->string;
    uintptr_t right = (uintptr_t)((const TrustedString *)b)->string;
    return (left > right) - (left < right);
}

void trust_sort(TrustedString *strings, size_t count) {
    if (count) qsort(strings, count, sizeof *strings, compare_strings);
}

Trust trust_of_string(const Run *run, const json_t *string) {
    if (!run->trusted_count) return TRUST_NONE;
    const TrustedString *found = bsearch(&(TrustedString){.string = string}, run->trusted, run->trusted_count,
                                         sizeof *run->trusted, compare_strings);
    return found ? found->trust : TRUST_NONE;
}

void trust_catch_up(Run *run, size_t more) {
    size_t size = run->out->size;
    RESERVE(run->trust, run->trust_capacity, size + more + 1);
    memset(run->trust + run->trust_size, TRUST_NONE, size - run->trust_size);
    run->trust_size = size;
}

void run_put_text(Run *run, Value text) {
    size_t start = run->out->size;
    if (text.trust != TRUST_NONE) trust_catch_up(run, text.size);
    run_put(run, text.text, text.size);
    if (text.trust == TRUST_NONE) return;
    trust_copy(run->trust + start, text);
    run->trust_size += text.size;
}

Value text_since(Run *run, size_t mark) {
    size_t size = run->out->size - mark;
    uint8_t trust = TRUST_NONE;
    if (run->trust_size > mark) {
        trust_catch_up(run, 0);
        bool is_even = memcmp(run->trust + mark, run->trust + mark + 1, size - 1) == 0;
        trust = is_even ? run->trust[mark] : trust_power(size);
        run->trust_size = mark;
    }
    size_t distance = trust >= LEAST_POWER ? (size_t)1 << trust : 0;
    char *copy = run_allocate(run, distance + size, 1);
    memcpy(copy, buffer_text(run->out) + mark, size);
    if (distance) memcpy(copy + distance, run->trust + mark, size);
    buffer_truncate(run->out, mark);
    return with_trust(make_text(copy, size), trust);
}
