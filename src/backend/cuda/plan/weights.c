#include "backend/cuda/plan/weights.h"

#include <string.h>

#include "backend/fp8_inputs.h"

void uploads_free(Uploads *uploads) {
    for (size_t i = 0; i < uploads->vector_count; i++) free(uploads->vectors[i].data);
    free(uploads->vectors);
    free(uploads->matrices);
    *uploads = (Uploads){.allocator = uploads->allocator};
}

void *place_vector(Uploads *uploads, const void *data, size_t bytes) {
    if (!data) return NULL;
    void *to = allocator_take(uploads->allocator, bytes);
    RESERVE(uploads->vectors, uploads->vector_capacity, uploads->vector_count + 1);
    uploads->vectors[uploads->vector_count++] =
        (VectorUpload){.to = to, .data = xmemdup(data, bytes), .bytes = bytes};
    return to;
}

static void note_upload(Uploads *uploads, MatrixUpload upload) {
    RESERVE(uploads->matrices, uploads->matrix_capacity, uploads->matrix_count + 1);
    uploads->matrices[uploads->matrix_count++] = upload;
}

/* Groups that are no power of two, or wider than a tile, repeat their scales. */
static TiledMatrix tiled_format(const Matrix *matrix) {
    MatrixFormat format = matrix->format;
    if (code_bits(format.code) == 16) return (TiledMatrix){.code = CODE_BF16};
    unsigned group = format.group >= matrix->cols ? TILE_COLS : (unsigned)format.group;
    return (TiledMatrix){
        .code = format.code, .group_shift = __builtin_ctz(group | TILE_COLS), .has_zeros = format.has_zeros};
}

bool gpu_can_fuse(const Matrix *a, const Matrix *b) {
    TiledMatrix first = tiled_format(a);
    TiledMatrix second = tiled_format(b);
    if (first.code != second.code || first.group_shift != second.group_shift || !a->order != !b->order)
        return false;
    return !a->order || memcmp(a->order, b->order, a->cols * sizeof *a->order) == 0;
}

/* Sets tile_bytes, and returns the bytes of an n x k matrix. */
static size_t size_tiles(TiledMatrix *tiled, int n, int k) {
    int group_bytes = tiled->has_zeros ? layout_group_bytes(tiled->code) : layout_scale_bytes(tiled->code);
    tiled->tile_bytes =
        TILE_STRIPS * layout_strip_bytes(tiled->code) + (TILE_COLS >> tiled->group_shift) * group_bytes;
    return (size_t)CEIL_DIV(n, TILE_ROWS) * CEIL_DIV(k, TILE_COLS) * tiled->tile_bytes;
}

GpuMatrix describe_int8_copy(const GpuMatrix *matrix) {
    GpuMatrix copy = {.n = matrix->n,
                      .k = matrix->k,
                      .tiled = {.code = CODE_INT8, .group_shift = __builtin_ctz(TILE_COLS)},
                      .codes = 1U << CODE_INT8};
    copy.bytes = size_tiles(&copy.tiled, copy.n, copy.k);
    return copy;
}

/* Each expert's `count` linears, or the only `count`, which become one matrix. They share their column order.
 */
typedef struct {
    const Linear *linears; /* [max(experts, 1)][count] */
    int count, experts;
    bool interleaved; /* row by row in turn, instead of end to end */
    uintptr_t host;   /* 0, or where in host memory the first expert's tiles go */
    size_t host_step;
} Fusion;

static int fused_rows(Fusion fusion) {
    int rows = 0;
    for (int i = 0; i < fusion.count; i++) rows += fusion.linears[i].matrix->rows;
    return rows;
}

/* Gives one expert's format, and returns its bytes. */
static size_t size_fused(Fusion fusion, int set, TiledMatrix *tiled) {
    const Linear *own = fusion.linears + (size_t)set * fusion.count;
    *tiled = tiled_format(own->matrix);
    for (int i = 1; i < fusion.count; i++) tiled->has_zeros |= tiled_format(own[i].matrix).has_zeros;
    return size_tiles(tiled, fused_rows(fusion), fusion.linears->matrix->cols);
}

static const int32_t *const *place_orders(Uploads *uploads, Fusion fusion) {
    const int32_t *orders[MAX_EXPERTS];
    int sets = MAX(fusion.experts, 1);
    bool any = false;
    for (int set = 0; set < sets; set++) {
        const Matrix *matrix = fusion.linears[(size_t)set * fusion.count].matrix;
        orders[set] = place_vector(uploads, matrix->order, matrix->cols * sizeof *matrix->order);
        any |= matrix->order != NULL;
    }
    return any ? place_vector(uploads, (const void *)orders, sets * sizeof *orders) : NULL;
}

static const float *place_biases(Uploads *uploads, Fusion fusion, int n) {
    float *biases = xcalloc(n + 1, sizeof *biases);
    bool any = false;
    for (int i = 0, first = 0; i < fusion.count; i++) {
        Linear linear = fusion.linears[i];
        for (int row = 0; linear.bias && row < linear.matrix->rows; row++)
            biases[fusion.interleaved ? row * fusion.count + i : first + row] = linear.bias[row];
        any |= linear.bias != NULL;
        first += linear.matrix->rows;
    }
    const float *placed = place_vector(uploads, any ? biases : NULL, (n + 1) * sizeof *biases);
    free(biases);
    return placed;
}

static int padding_of(const Matrix *matrix) {
    int inputs = matrix->order ? 0 : matrix->cols;
    for (int k = 0; matrix->order && k < matrix->cols; k++) inputs = MAX(inputs, matrix->order[k] + 1);
    return matrix->cols - inputs;
}

static GpuMatrix place_fused(Uploads *uploads, Fusion fusion) {
    const Matrix *first = fusion.linears->matrix;
    GpuMatrix placed = {.n = fused_rows(fusion),
                        .k = first->cols,
                        .padding = padding_of(first),
                        .offloaded = fusion.host != 0,
                        .fp8_group = FP8_INPUT_LONGEST_GROUP};

    int sets = MAX(fusion.experts, 1);
    TiledMatrix tiled[MAX_EXPERTS];
    size_t starts[MAX_EXPERTS + 1] = {0};
    for (int set = 0; set < sets; set++) {
        size_t bytes = size_fused(fusion, set, &tiled[set]);
        starts[set + 1] = starts[set] + (fusion.host ? fusion.host_step : bytes);
        placed.codes |= 1U << tiled[set].code;
        placed.fp8_group =
            MIN(placed.fp8_group, matrix_fp8_group(fusion.linears[(size_t)set * fusion.count].matrix));
    }
    placed.bytes = starts[sets];
    placed.alike = true;

    uintptr_t tiles = fusion.host ? fusion.host : (uintptr_t)allocator_take(uploads->allocator, placed.bytes);
    for (int set = 0; set < sets; set++) {
        tiled[set].tiles = (uint8_t *)(tiles + starts[set]);
        if (tiled[set].code != tiled->code || tiled[set].tile_bytes != tiled->tile_bytes ||
            tiled[set].group_shift != tiled->group_shift)
            placed.alike = false;
        for (int i = 0, row = 0; i < fusion.count; i++) {
            const Matrix *matrix = fusion.linears[set * fusion.count + i].matrix;
            note_upload(uploads, (MatrixUpload){.matrix = matrix,
                                                .rows = matrix->rows,
                                                .to = tiled[set],
                                                .to_first = fusion.interleaved ? i : row,
                                                .to_step = fusion.interleaved ? fusion.count : 1});
            row += matrix->rows;
        }
    }
    placed.expert_step = placed.alike && !fusion.host ? starts[1] : 0;
    placed.tiled = tiled[0];
    placed.experts = place_vector(uploads, fusion.experts ? tiled : NULL, fusion.experts * sizeof *tiled);
    placed.orders = place_orders(uploads, fusion);
    placed.bias = place_biases(uploads, fusion, placed.n);
    return placed;
}

GpuMatrix place_linear(Uploads *uploads, Linear linear) {
    return place_fused(uploads, (Fusion){.linears = &linear, .count = 1});
}

Projection place_projection(Uploads *uploads, const Linear *linears, int count) {
    Projection projection = {0};
    CHECK(count <= (int)COUNT_OF(projection.parts));
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && gpu_can_fuse(linears[first].matrix, linears[end].matrix)) end++;
        projection.parts[projection.count++] =
            place_fused(uploads, (Fusion){.linears = linears + first, .count = end - first});
    }
    return projection;
}

/* It points into itself, so it must not be moved. If gate and up are fused, `up` has no linears. */
typedef struct {
    Linear pairs[2 * MAX_EXPERTS], gates[MAX_EXPERTS], ups[MAX_EXPERTS], downs[MAX_EXPERTS];
    Fusion gate, up, down;
    float limit;
} MlpFusions;

static void fuse_mlps(MlpFusions *fusions, const Mlp *mlps, int experts) {
    bool fused = true;
    fusions->limit = mlps->limit;
    for (int i = 0; i < MAX(experts, 1); i++) {
        fusions->pairs[2 * i] = fusions->gates[i] = mlps[i].gate;
        fusions->pairs[2 * i + 1] = fusions->ups[i] = mlps[i].up;
        fusions->downs[i] = mlps[i].down;
        fused &= gpu_can_fuse(mlps[i].gate.matrix, mlps[i].up.matrix);
    }
    fusions->gate = (Fusion){.linears = fused ? fusions->pairs : fusions->gates,
                             .count = fused ? 2 : 1,
                             .experts = experts,
                             .interleaved = fused};
    fusions->up = (Fusion){.linears = fusions->ups, .count = fused ? 0 : 1, .experts = experts};
    fusions->down = (Fusion){.linears = fusions->downs, .count = 1, .experts = experts};
}

static GpuMlp place_fusions(Uploads *uploads, const MlpFusions *fusions) {
    GpuMlp mlp = {.fused = !fusions->up.count, .limit = fusions->limit};
    mlp.gate = place_fused(uploads, fusions->gate);
    if (!mlp.fused) mlp.up = place_fused(uploads, fusions->up);
    mlp.down = place_fused(uploads, fusions->down);
    return mlp;
}

GpuMlp place_mlp(Uploads *uploads, const Mlp *mlps, int experts) {
    MlpFusions fusions;
    fuse_mlps(&fusions, mlps, experts);
    return place_fusions(uploads, &fusions);
}

static size_t largest_expert(Fusion fusion) {
    size_t largest = 0;
    for (int set = 0; fusion.count && set < fusion.experts; set++) {
        size_t bytes = size_fused(fusion, set, &(TiledMatrix){0});
        largest = MAX(largest, bytes);
    }
    return ROUND_UP(largest, DEVICE_ALIGNMENT);
}

ExpertLayout expert_layout(const Mlp *mlps, int experts) {
    MlpFusions fusions;
    fuse_mlps(&fusions, mlps, experts);
    ExpertLayout layout = {.up_at = largest_expert(fusions.gate)};
    layout.down_at = layout.up_at + largest_expert(fusions.up);
    layout.bytes = layout.down_at + largest_expert(fusions.down);
    return layout;
}

GpuMlp place_experts_at(Uploads *uploads, const Mlp *mlps, int experts, uint8_t *host) {
    ExpertLayout layout = expert_layout(mlps, experts);
    MlpFusions fusions;
    fuse_mlps(&fusions, mlps, experts);
    fusions.gate.host = (uintptr_t)host;
    fusions.up.host = (uintptr_t)host + layout.up_at;
    fusions.down.host = (uintptr_t)host + layout.down_at;
    fusions.gate.host_step = fusions.up.host_step = fusions.down.host_step = layout.bytes;
    size_t first = uploads->matrix_count;
    GpuMlp mlp = place_fusions(uploads, &fusions);
    for (size_t i = first; i < uploads->matrix_count; i++) {
        uploads->matrices[i].host = host;
        uploads->matrices[i].host_bytes = experts * layout.bytes;
    }
    return mlp;
}

GpuMatrix place_heads(Uploads *uploads, const Matrix *matrix, HeadSlices slices) {
    GpuMatrix placed = {.n = matrix->cols, .k = slices.rows, .heads = slices.heads, .tiled.code = CODE_BF16};
    if (!slices.transposed) {
        placed.n = slices.rows;
        placed.k = matrix->cols;
        placed.tiled = tiled_format(matrix);
        placed.orders = place_orders(uploads, (Fusion){.linears = &(Linear){.matrix = matrix}, .count = 1});
    }
    placed.codes = 1U << placed.tiled.code;
    placed.bytes = slices.heads * size_tiles(&placed.tiled, placed.n, placed.k);
    placed.tiled.tiles = allocator_take(uploads->allocator, placed.bytes);
    for (int head = 0; head < slices.heads; head++)
        note_upload(uploads, (MatrixUpload){.matrix = matrix,
                                            .first = slices.first + head * slices.step,
                                            .rows = slices.rows,
                                            .to = placed.tiled,
                                            .to_first = head * ROUND_UP(placed.n, TILE_ROWS),
                                            .to_step = 1,
                                            .transposed = slices.transposed});
    return placed;
}
