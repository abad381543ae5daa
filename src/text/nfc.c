/* utf8proc supplies the tables and the composition. Its own entry point is not used: it orders marks with a
 * bubble sort, which a long run of them makes quadratic, and it has no fast path. */
#include "text/nfc.h"

#include <utf8proc.h>

#include "base/memory.h"
#include "text/ascii.h"

typedef struct {
    int32_t first, last;
} Range;

/* The tokenizers library normalizes by Unicode 9, so it leaves these later marks alone. U+11A7 is no mark,
 * but utf8proc takes it for a final consonant and drops it. */
static const Range untouched[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
    {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x11A7, 0x11A7},   {0x1715, 0x1715},   {0x1ABF, 0x1ACE},
    {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF},
    {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11943}, {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47},
    {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42},
    {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
    {0x1E4EC, 0x1E4EF},
};

/* Decomposed code points that wait to be ordered and composed. */
typedef struct {
    int32_t *points;
    uint64_t *keys;
    size_t count, point_capacity, key_capacity;
} Run;

static bool is_untouched(int32_t point) {
    for (size_t i = 0; i < COUNT_OF(untouched) && untouched[i].first <= point; i++)
        if (point <= untouched[i].last) return true;
    return false;
}

/* Latin letters and common Chinese characters: already composed, and never joined to what precedes them. */
static bool is_plain(int32_t point) { return point < 0x300 || (point >= 0x4E00 && point <= 0x9FFF); }

static int combining_class(int32_t point) { return utf8proc_get_property(point)->combining_class; }

static int compare_keys(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* A stable sort by combining class: a key is the class, then the position, then the code point. */
static void order_marks(Run *run, int32_t *marks, size_t count) {
    RESERVE(run->keys, run->key_capacity, count);
    for (size_t i = 0; i < count; i++)
        run->keys[i] = (uint64_t)combining_class(marks[i]) << 56 | (uint64_t)i << 21 | (uint64_t)marks[i];
    qsort(run->keys, count, sizeof *run->keys, compare_keys);
    for (size_t i = 0; i < count; i++) marks[i] = (int32_t)(run->keys[i] & 0x1FFFFF);
}

static void run_add(Run *run, int32_t point) {
    enum { LONGEST = 4 };
    RESERVE(run->points, run->point_capacity, run->count + LONGEST);
    utf8proc_ssize_t count =
        utf8proc_decompose_char(point, run->points + run->count, LONGEST, UTF8PROC_DECOMPOSE, NULL);
    CHECK(count > 0 && count <= LONGEST);
    run->count += count;
}

static void run_flush(Run *run, Buffer *out) {
    if (!run->count) return;
    for (size_t start = 0, end = 0; start < run->count; start = ++end) {
        while (end < run->count && combining_class(run->points[end])) end++;
        if (end - start > 1) order_marks(run, run->points + start, end - start);
    }
    /* This encodes in place, and ends with a NUL that may need one more element. */
    RESERVE(run->points, run->point_capacity, run->count + 1);
    utf8proc_ssize_t size =
        utf8proc_reencode(run->points, (utf8proc_ssize_t)run->count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    CHECK(size >= 0);
    buffer_append(out, run->points, size);
    run->count = 0;
}

void nfc_append(Buffer *out, const char *text, size_t size) {
    Run run = {0};
    size_t copied = 0;     /* text before this is in `out` or in the run */
    size_t base_start = 0; /* the latest plain character, which a mark may still join */
    int32_t base = 0;
    for (size_t at = 0, length; at < size; at += length) {
        if ((uint8_t)text[at] < 0x80)
            at += ascii_size(text + at, size - at) - 1; /* only the last can take a mark */
        int32_t point = (uint8_t)text[at];
        length = point < 0x80 ? 1 : utf8proc_iterate((const uint8_t *)text + at, MIN(size - at, 4), &point);
        CHECK(point >= 0);
        if (is_plain(point)) {
            run_flush(&run, out);
            base_start = at;
            base = point;
            continue;
        }
        if (copied < at) {
            buffer_append(out, text + copied, base_start - copied);
            run_add(&run, base);
        }
        if (is_untouched(point)) {
            run_flush(&run, out);
            buffer_append(out, text + at, length);
        } else {
            run_add(&run, point);
        }
        copied = at + length;
    }
    run_flush(&run, out);
    buffer_append(out, text + copied, size - copied);
    free(run.points);
    free(run.keys);
}

/* Nothing joins across the start of an ASCII character, so pieces that end there are normalized alone. */
void nfc_append_traced(Buffer *out, Buffer *out_trust, const char *text, const uint8_t *trust, size_t size) {
    for (size_t start = 0, end = 0; start < size; start = end) {
        end += ascii_size(text + end, size - end);
        while (end < size && (uint8_t)text[end] >= 0x80) end++;
        size_t first = out->size, head = 0, tail = 0;
        nfc_append(out, text + start, end - start);
        size_t made = out->size - first, shorter = MIN(made, end - start);
        while (head < shorter && out->data[first + head] == text[start + head]) head++;
        while (head + tail < shorter && out->data[out->size - 1 - tail] == text[end - 1 - tail]) tail++;
        uint8_t least = trust[MIN(start + head, end - 1)];
        for (size_t at = start + head; at < end - tail; at++) least = MIN(least, trust[at]);
        buffer_append(out_trust, trust + start, head);
        for (size_t i = head + tail; i < made; i++) buffer_putc(out_trust, (char)least);
        buffer_append(out_trust, trust + end - tail, tail);
    }
}
