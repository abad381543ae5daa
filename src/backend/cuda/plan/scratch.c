#include "backend/cuda/plan/scratch.h"

View scratch_view(ScratchLayout *scratch, BufferId id, size_t elements) {
    size_t bytes = ROUND_UP(elements * buffer_element_bytes(id), DEVICE_ALIGNMENT);
    CHECK(id >= FIRST_SCRATCH_BUFFER && (!scratch->placed || bytes <= scratch->bytes[id]));
    scratch->bytes[id] = MAX(scratch->bytes[id], bytes);
    /* Kernels' arguments use NULL for what is absent. */
    void *data = scratch->placed ? scratch->addresses[id] : (void *)DEVICE_ALIGNMENT;
    return (View){.id = id, .data = data, .elements = elements};
}

static void note_conflicts(ScratchLayout *scratch, BufferSet begun, BufferSet live) {
    while (begun) {
        BufferId id = buffer_set_pop(&begun);
        BufferSet others = live & SCRATCH_BUFFERS & ~BUFFER_BIT(id);
        CHECK(!scratch->placed || !(others & ~scratch->conflicts[id]));
        scratch->conflicts[id] |= others;
    }
}

/* Two lifetimes overlap if one begins during the other. A kernel writes only after its PDL wait, when all
 * before it on its stream have ended. The tasks from a fork to its join count as one. */
void scratch_admit(ScratchLayout *scratch, const TaskList *list) {
    BufferSet live = 0;
    BufferSet begun = 0;
    bool forked = false;
    for (size_t i = list->count; i-- > 0;) {
        const Task *task = &list->tasks[i];
        live |= task->reads | task->writes;
        begun |= task->begins;
        if (task->forks) forked = false;
        if (!forked) {
            note_conflicts(scratch, begun & live, live);
            live &= ~begun;
            begun = 0;
        }
        if (task->joins) forked = true;
    }
    CHECK(!(live & SCRATCH_BUFFERS));
}

static bool in_conflict(const ScratchLayout *scratch, BufferId a, BufferId b) {
    return (scratch->conflicts[a] & BUFFER_BIT(b)) || (scratch->conflicts[b] & BUFFER_BIT(a));
}

static bool overlap(const ScratchLayout *scratch, BufferId a, BufferId b) {
    const size_t *offsets = scratch->offsets;
    return MAX(offsets[a], offsets[b]) < MIN(offsets[a] + scratch->bytes[a], offsets[b] + scratch->bytes[b]);
}

static BufferId largest_of(const ScratchLayout *scratch, BufferSet set) {
    BufferId largest = buffer_set_pop(&set);
    while (set) {
        BufferId id = buffer_set_pop(&set);
        if (scratch->bytes[id] > scratch->bytes[largest]) largest = id;
    }
    return largest;
}

/* First fit, from the largest buffer down. */
static void assign_offsets(ScratchLayout *scratch) {
    size_t *offsets = scratch->offsets;
    for (BufferSet done = 0; done != SCRATCH_BUFFERS;) {
        BufferId id = largest_of(scratch, SCRATCH_BUFFERS & ~done);
        for (BufferSet others = done; others;) {
            BufferId other = buffer_set_pop(&others);
            if (!in_conflict(scratch, id, other) || !overlap(scratch, id, other)) continue;
            offsets[id] = offsets[other] + scratch->bytes[other];
            others = done;
        }
        scratch->total_bytes = MAX(scratch->total_bytes, offsets[id] + scratch->bytes[id]);
        done |= BUFFER_BIT(id);
    }
}

void scratch_place(ScratchLayout *scratch, Allocator *allocator) {
    if (!scratch->placed) assign_offsets(scratch);
    uintptr_t start = (uintptr_t)allocator_take(allocator, scratch->total_bytes);
    for (BufferId id = FIRST_SCRATCH_BUFFER; id < BUFFER_COUNT; id++) {
        scratch->addresses[id] = (uint8_t *)(start + scratch->offsets[id]);
        for (BufferId other = FIRST_SCRATCH_BUFFER; other < BUFFER_COUNT; other++)
            if (!overlap(scratch, id, other)) scratch->conflicts[id] |= BUFFER_BIT(other);
    }
    scratch->placed = true;
}
