#include "backend/cuda/plan/head_screen.h"

#include "backend/cuda/plan/cache_size.h"

/* About twice what the two kernels take. */
static const double LEAST_SAVED_SECONDS = 20e-6;

/* A row of the head saves k bytes. On an H100, each of its logits costs the two kernels as much time as so
 * many bytes. Beyond MOST_ROWS the GEMM is no longer bound by reading. */
enum { BYTES_PER_LOGIT = 64, MOST_ROWS = 64 };

/* The copy may take one part in so many of the memory that is left after one longest sequence. */
enum { SPARE_MEMORY_PARTS = 8 };

/* A row with top-k has more tokens to compute again, and counts as so many rows. */
enum { TOP_K_ROWS = 4 };

HeadScreen head_screen_describe(const GpuModel *model, const Gpu *gpu) {
    const GpuMatrix *exact = &model->layers[model->program->op_count - 1].table;
    if (exact->tiled.code != CODE_BF16 || exact->k % TILE_COLS || gpu->invariant) return (HeadScreen){0};
    GpuMatrix rounded = describe_int8_copy(exact);
    if ((double)(exact->bytes - rounded.bytes) / gpu->bandwidth < LEAST_SAVED_SECONDS) return (HeadScreen){0};
    return (HeadScreen){.head = {.exact = exact->tiled, .rounded = rounded.tiled, .k = exact->k},
                        .rounded = rounded,
                        .most_rows = MIN(MOST_ROWS, exact->k / BYTES_PER_LOGIT)};
}

static bool can_spare(size_t bytes, const Program *program, const Gpu *gpu, const Plan *sizes) {
    const Limits *limits = &sizes->limits;
    size_t sequence_pages =
        (size_t)program->cache_groups * plan_table_pages(sizes) + 2 * sizes->snapshot_pages;
    size_t cache_bytes = limits->cache_bytes ? limits->cache_bytes : sequence_pages * sizes->page_bytes;
    size_t needed =
        sizes->weight_bytes + sizes->state_bytes + sizes->scratch_bytes + cache_bytes + sizes->page_bytes;
    return needed + bytes * (limits->cache_bytes ? 1 : SPARE_MEMORY_PARTS) <= gpu_budget_bytes(gpu, limits);
}

/* The MTP layer's head is by default the same copy. */
static uint8_t *draft_head_tiles(const GpuModel *model) {
    const Program *program = model->program;
    const TiledMatrix *last = &model->layers[program->op_count + program->draft_op_count - 1].table.tiled;
    return last->code == CODE_INT8 ? last->tiles : NULL;
}

void head_screen_place(HeadScreen *screen, const GpuModel *model, const Gpu *gpu, const Plan *sizes,
                       Allocator *allocator) {
    if (!screen->rounded.n) return;
    uint8_t *tiles = draft_head_tiles(model);
    size_t error_bytes = ROUND_UP(screen->rounded.n, TILE_ROWS) * sizeof(float);
    size_t tile_bytes = tiles ? 0 : ROUND_UP(screen->rounded.bytes, DEVICE_ALIGNMENT);
    bool crowds_experts = tile_bytes && sizes->offload.layers; /* their pool gains more from the room */
    if (crowds_experts || !can_spare(error_bytes + tile_bytes, model->program, gpu, sizes)) {
        *screen = (HeadScreen){0};
        return;
    }
    screen->rounded.tiled.tiles = tiles ? tiles : allocator_take(allocator, tile_bytes);
    screen->head.rounded = screen->rounded.tiled;
    screen->head.errors = allocator_take(allocator, error_bytes);
}

bool head_screen_pays(const HeadScreen *screen, const Step *step, const Sampling *samplings) {
    int rows = 0;
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        const Sampling *sampling = &samplings[entry->slot];
        if (entry->scored && !can_screen(sampling, entry->top)) return false;
        rows += entry->scored * (needs_whole_row(sampling, -1) ? TOP_K_ROWS : 1);
    }
    return rows <= screen->most_rows;
}
