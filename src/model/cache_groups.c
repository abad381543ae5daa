#include "model/cache_groups.h"

#include "base/memory.h"

static int group_count(const int counts[2], int size) {
    return CEIL_DIV(counts[0], size) + CEIL_DIV(counts[1], size);
}

/* The size that leaves the fewest slices of a page unused, and of those the largest. */
static int best_size(const int counts[2]) {
    int best = MAX(counts[0], counts[1]);
    for (int size = best - 1; size > 0 && group_count(counts, size) <= MAX_CACHE_GROUPS; size--)
        if (size * group_count(counts, size) < best * group_count(counts, best)) best = size;
    return best;
}

static void place_states(Program *program, Op *ops) {
    for (Op *op = ops; op < ops + program->op_count; op++) {
        if (op->kind != OP_DELTA) continue;
        op->delta.state_at = program->state_values;
        program->state_values += delta_state_values(&op->delta);
    }
}

/* Snapshots need pages, so a model that was cut down to its recurrent layers still has some. */
static void deal_without_attention(Program *program) {
    program->cache_groups = program->cache_layers = program->group_layers[0] = 1;
    program->cache_width = program->hidden;
    program->cache_heads = 0;
}

void deal_cache_groups(Program *program, Op *ops, const int *windows) {
    place_states(program, ops);
    int counts[2] = {0}; /* full, windowed */
    const Op *end = ops + program->op_count + program->draft_op_count;
    const int *next_window = windows;
    for (const Op *op = ops; op < end; op++) {
        if (op->kind == OP_GQA || op->kind == OP_MLA) counts[*next_window++ > 0]++;
        next_window += op->kind == OP_DELTA;
    }
    int size = best_size(counts);
    if (!size) {
        deal_without_attention(program);
        return;
    }
    program->cache_layers = size;
    program->cache_groups = group_count(counts, size);

    int next[2] = {0, ROUND_UP(counts[0], size)};
    for (Op *op = ops; op < end; op++) {
        windows += op->kind == OP_DELTA;
        if (op->kind != OP_GQA && op->kind != OP_MLA) continue;
        int window = *windows++, place = next[window > 0]++;
        CacheSlice slice = {place / size, place % size};
        program->windows[slice.group] = window;
        program->group_layers[slice.group] = slice.layer + 1;
        if (op->kind == OP_GQA) {
            op->gqa.cache = slice;
            program->cache_width = 2 * op->gqa.kv_heads * op->gqa.head_dim;
            program->cache_heads = op->gqa.kv_heads;
        } else {
            op->mla.cache = slice;
            program->cache_width = mla_cache_width(&op->mla);
            program->cache_heads = 1;
        }
    }
}
