#include "backend/cuda/long_chunk.h"

#include "backend/cuda/kernels/flat_attention.h"

/* Results are rounded to BF16 after each stretch, so there should be few. */
enum { STRETCH_POSITIONS = 16384 };

Stretch stretch_open(CudaDevice *device, const AttentionShape *shape, int expanded_width, int max_len,
                     int max_rows) {
    size_t positions = MIN(max_len, STRETCH_POSITIONS);
    size_t record_values = shape->latent ? shape->key_dim : 2 * shape->kv_heads * shape->key_dim;
    Stretch stretch = {.positions = (int)positions};
    stretch.records = device_alloc(device, positions * record_values * sizeof(Bf16));
    stretch.expanded = device_alloc(device, positions * expanded_width * sizeof(Bf16));
    stretch.levels = device_alloc(device, (size_t)max_rows * shape->heads * sizeof(float));
    return stretch;
}

void attend_long_chunk(const Multiplier *multiplier, const Stretch *stretch, const Attention *attention,
                       const Weights *expander, const Entry *entry, int row) {
    const AttentionShape *shape = &attention->shape;
    FlatAttention flat = {.heads = shape->heads,
                          .kv_heads = shape->kv_heads,
                          .dim = shape->key_dim,
                          .score_scale = attention->score_scale,
                          .window = attention->window,
                          .q = attention->q + (size_t)row * attention->q_stride,
                          .q_stride = attention->q_stride,
                          .rows = entry->rows,
                          .position = entry->position,
                          .kv = stretch->records,
                          .levels = stretch->levels};
    if (expander) {
        flat.kv = stretch->expanded, flat.kv_heads = flat.heads, flat.dim = flat.q_stride / flat.heads;
        flat.common_key = stretch->records + expander->k, flat.common_stride = shape->key_dim;
    }
    flat.out = attention->out + (size_t)row * flat.heads * flat.dim;

    int end = entry->position + entry->rows;
    flat.first = flat.window ? MAX(0, entry->position - flat.window + 1) : 0;
    for (; flat.first < end; flat.first += flat.count, flat.resumes = true) {
        flat.count = MIN(stretch->positions, end - flat.first);
        launch_gather(multiplier->gpu, &(Gather){attention->cache, attention->slots, entry->slot,
                                                 shape->kv_heads, flat.first, flat.count, stretch->records});
        if (expander)
            multiply(multiplier, expander,
                     (Matmul){.m = flat.count,
                              .x = stretch->records,
                              .x_stride = shape->key_dim,
                              .y = stretch->expanded});
        launch_flat_attention(multiplier->gpu, &flat);
    }
}
