#include "backend/cpu/weights.h"

#include "base/log.h"
#include "base/memory.h"

enum { PANELS_PER_READ = 4 };

const Packed *weights_add_rows(Weights *weights, const Matrix *matrix, int first_row, int rows) {
    Packed shape = packed_describe(matrix, first_row, rows);
    weights->bytes += packed_bytes(&shape);
    weights->widest = MAX(weights->widest, matrix->cols);
    weights->all = reserve(weights->all, &weights->capacity, weights->count + 1, sizeof(Packed *));
    return weights->all[weights->count++] = xmemdup(&shape, sizeof shape);
}

static void fill_task(void *packed, int index, int worker) {
    (void)worker;
    packed_fill(packed, index * PANELS_PER_READ, PANELS_PER_READ);
}

bool weights_pack(Weights *weights, Pool *pool, Error *error) {
    if (!region_open(&weights->memory, weights->bytes, true, "the weights", error)) return false;
    uint8_t *next = weights->memory.data;
    Progress progress = {.label = "Loading weights", .total_bytes = weights->bytes};
    for (size_t i = 0; i < weights->count; i++) {
        Packed *packed = weights->all[i];
        packed_place(packed, next);
        next += packed_bytes(packed);
        pool_run(pool, CEIL_DIV(packed->panels, PANELS_PER_READ), fill_task, packed);
        progress_show(&progress, (uint64_t)(next - (uint8_t *)weights->memory.data));
    }
    progress_end(&progress);
    return true;
}

void weights_close(Weights *weights) {
    for (size_t i = 0; i < weights->count; i++) free(weights->all[i]);
    free(weights->all);
    region_close(&weights->memory);
}
