#include "engine/recency.h"

#include <string.h>

#include "base/memory.h"

/* A stamp and an entry of the table have a time above this many bits. Below, a stamp counts down along a
 * history, and an entry has some of the prefix's hash. */
enum { LOW_BITS = 24, LOW_MASK = (1 << LOW_BITS) - 1 };

/* A prefix that stayed away while the cache could have filled this many times has only been resting. */
enum { HORIZON = 4 };
enum { MOST_USES = 1 << 20 };

void recency_init(Recency *recency, int64_t pages, Stamp newest) {
    size_t count = 1;
    while (count < (size_t)MIN(HORIZON * pages, MOST_USES)) count *= 2;
    *recency = (Recency){
        .now = (newest >> LOW_BITS) + 1, .uses = xcalloc(count, sizeof(uint64_t)), .use_mask = count - 1};
}

void recency_free(Recency *recency) { free(recency->uses); }

void recency_forget_uses(Recency *recency) {
    memset(recency->uses, 0, (recency->use_mask + 1) * sizeof *recency->uses);
}

static uint64_t *use_of(const Recency *recency, PrefixHash hash) {
    return &recency->uses[hash.low64 & recency->use_mask];
}

void recency_note_use(Recency *recency, const PrefixHash *hashes, int count) {
    for (int i = 0; i < count; i++)
        *use_of(recency, hashes[i]) = recency->now << LOW_BITS | (hashes[i].high64 & LOW_MASK);
}

/* Only if most of what is missing was seen before: a new conversation may well start with a lost prefix. A
 * hash vouches for all before it, so one entry that survives is enough. */
Probation recency_probation(const Recency *recency, const PrefixHash *hashes, int count, int hit,
                            int64_t capacity) {
    for (int i = count - 1; i >= hit + (count - hit) / 2; i--) {
        uint64_t use = *use_of(recency, hashes[i]);
        uint64_t used_at = use >> LOW_BITS;
        if (!used_at || (use & LOW_MASK) != (hashes[i].high64 & LOW_MASK)) continue;
        if (recency->now - used_at > (uint64_t)(HORIZON * capacity)) break;
        return (Probation){.first_page = hit, .used_at = used_at};
    }
    return (Probation){0};
}

Stamp recency_stamp(Probation probation, uint64_t time, int index) {
    if (probation.used_at && index >= probation.first_page) time = probation.used_at;
    return time << LOW_BITS | (Stamp)(LOW_MASK - MIN(index, LOW_MASK));
}
