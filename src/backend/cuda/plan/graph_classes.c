#include "backend/cuda/plan/graph_classes.h"

/* A few short sequences have too little cache to give every SM some, so they have classes by context. */
static int next_context(StepClass class) {
    if (class.entries > 4) return 0;
    if (!class.context) return 2048;
    return class.context == 2048 && class.entries <= 2 ? 8192 / class.entries : 0;
}

/* The direct expert kernels read weights for a padding row too. With more entries, padding costs little while
 * a step is bound by reading weights, so steps are coarser up to 64. */
static int next_entries(int entries) {
    if (entries < 8) return entries + 1;
    int power = 1 << (31 - __builtin_clz(entries));
    return entries + (entries < 64 ? power / 2 : MAX(16, power / 8));
}

static bool has_deeper_graph(const Limits *limits, StepClass class) {
    return limits->varies_depth && class.entries && class.entries <= GRAPH_DRAFTING_ENTRIES &&
           class.depth < MIN(GRAPH_DEPTH, limits->drafts) &&
           class.entries * (class.depth + 2) <= limits_decode_rows(limits);
}

bool next_graph_class(const Limits *limits, bool has_mtp, StepClass *class) {
    if (has_deeper_graph(limits, *class)) {
        class->depth++;
    } else {
        if (!class->context) {
            if (class->entries == limits->max_slots) return false;
            class->entries = MIN(next_entries(class->entries), limits->max_slots);
        }
        class->context = next_context(*class);
        class->depth = limits->varies_depth ? 0 : limits->drafts;
    }
    class->mtp_drafts = has_mtp ? class->depth : 0;
    return true;
}

bool graph_class_holds(const Limits *limits, StepClass class, const Step *step) {
    if (!step->entry_count || step->entry_count > class.entries) return false;
    if (limits->drafts && step->verifying_count < step->entry_count) return false;
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++)
        if (entry->rows != class.depth + 1 || !entry->scored ||
            (class.context && entry->position + entry->rows > class.context))
            return false;
    return true;
}
