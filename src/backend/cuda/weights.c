#include "backend/cuda/weights.h"

#include <string.h>

#include "backend/cuda/kernels/norm.h"
#include "backend/cuda/tiling.h"

/* Groups that are no power of two, or wider than a tile, repeat their scales. */
static Packed packed_format(const Matrix *matrix) {
    MatrixFormat format = matrix->format;
    if (code_bits(format.code) == 16) return (Packed){.code = CODE_BF16};
    int shift = format.group >= matrix->cols ? 7 : __builtin_ctz((unsigned)format.group | TILE_COLS);
    return (Packed){.code = format.code, .group_shift = shift, .has_zeros = format.has_zeros};
}

static bool can_join(const Matrix *a, const Matrix *b) {
    Packed first = packed_format(a), second = packed_format(b);
    if (first.code != second.code || first.group_shift != second.group_shift || !a->order != !b->order)
        return false;
    return !a->order || memcmp(a->order, b->order, a->cols * sizeof *a->order) == 0;
}

static size_t settle_tiles(Packed *packed, int n, int k) {
    int bits = code_bits(packed->code), groups = bits == 16 ? 0 : TILE_COLS >> packed->group_shift;
    packed->tile_bytes = TILE_ROWS * (TILE_COLS * bits + groups * (16 + packed->has_zeros * bits)) / 8;
    return (size_t)CEIL_DIV(n, TILE_ROWS) * CEIL_DIV(k, TILE_COLS) * packed->tile_bytes;
}

static uint8_t *offset_by(uint8_t *base, size_t bytes) { return base ? base + bytes : NULL; }

/* `linears` is [sets][count]; the members of a set share their order. */
static const int32_t *const *copy_orders(CudaDevice *device, const Linear *linears, int count, int sets) {
    const int32_t *orders[MAX_EXPERTS];
    bool any = false;
    for (int set = 0; set < sets; set++) {
        const Matrix *matrix = linears[(size_t)set * count].matrix;
        orders[set] = device_copy(device, matrix->order, matrix->cols * sizeof *matrix->order);
        any |= matrix->order != NULL;
    }
    return any ? device_copy(device, (const void *)orders, sets * sizeof *orders) : NULL;
}

static int padding_of(const Matrix *matrix) {
    int inputs = matrix->order ? 0 : matrix->cols;
    for (int k = 0; matrix->order && k < matrix->cols; k++) inputs = MAX(inputs, matrix->order[k] + 1);
    return matrix->cols - inputs;
}

static const float *copy_biases(CudaDevice *device, const Linear *linears, int count, int n, bool in_turn) {
    float *biases = xcalloc(n + 1, sizeof *biases);
    bool any = false;
    for (int i = 0, first = 0; i < count; first += linears[i++].matrix->rows) {
        for (int row = 0; linears[i].bias && row < linears[i].matrix->rows; row++)
            biases[in_turn ? row * count + i : first + row] = linears[i].bias[row];
        any |= linears[i].bias != NULL;
    }
    const float *copy = device_copy(device, any ? biases : NULL, (n + 1) * sizeof *biases);
    free(biases);
    return copy;
}

/* Each expert's `count` linears, or the only `count`, become one matrix: end to end, or row by row in turn.
 */
static Weights join(Uploader *uploader, const Linear *linears, int count, int experts, bool in_turn) {
    CudaDevice *device = uploader->device;
    Weights weights = {.k = linears->matrix->cols, .padding = padding_of(linears->matrix)};
    for (int i = 0; i < count; i++) weights.n += linears[i].matrix->rows;

    int sets = MAX(experts, 1);
    Packed packed[MAX_EXPERTS];
    size_t starts[MAX_EXPERTS + 1] = {0};
    for (int set = 0; set < sets; set++) {
        const Linear *own = linears + (size_t)set * count;
        packed[set] = packed_format(own->matrix);
        for (int i = 1; i < count; i++) packed[set].has_zeros |= packed_format(own[i].matrix).has_zeros;
        starts[set + 1] = starts[set] + settle_tiles(&packed[set], weights.n, weights.k);
        weights.codes |= 1U << packed[set].code;
    }
    uint8_t *tiles = device_alloc(device, starts[sets]);
    for (int set = 0; set < sets; set++) {
        packed[set].tiles = offset_by(tiles, starts[set]);
        for (int i = 0, first = 0; i < count; i++) {
            const Matrix *matrix = linears[set * count + i].matrix;
            upload_later(uploader, (Upload){matrix, 0, matrix->rows, packed[set], in_turn ? i : first,
                                            in_turn ? count : 1, false});
            first += matrix->rows;
        }
    }
    weights.packed = packed[0], weights.expert_step = starts[1];
    for (int set = 1; set < sets; set++)
        if (packed[set].code != packed->code || packed[set].tile_bytes != packed->tile_bytes)
            weights.expert_step = 0;
    weights.experts = device_copy(device, experts ? packed : NULL, experts * sizeof *packed);
    weights.orders = copy_orders(device, linears, count, sets);
    weights.bias = copy_biases(device, linears, count, weights.n, in_turn);
    return weights;
}

Weights weights_of(Uploader *uploader, Linear linear) { return join(uploader, &linear, 1, 0, false); }

Projection projection_of(Uploader *uploader, const Linear *linears, int count) {
    Projection projection = {0};
    CHECK(count <= (int)COUNT_OF(projection.parts));
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && can_join(linears[first].matrix, linears[end].matrix)) end++;
        projection.parts[projection.count++] = join(uploader, linears + first, end - first, 0, false);
    }
    return projection;
}

MlpWeights mlp_weights_of(Uploader *uploader, const Mlp *mlps, int experts) {
    Linear pairs[MAX_EXPERTS][2], gates[MAX_EXPERTS], ups[MAX_EXPERTS], downs[MAX_EXPERTS];
    MlpWeights weights = {.joined = true};
    for (int i = 0; i < MAX(experts, 1); i++) {
        pairs[i][0] = gates[i] = mlps[i].gate;
        pairs[i][1] = ups[i] = mlps[i].up;
        downs[i] = mlps[i].down;
        weights.joined &= can_join(gates[i].matrix, ups[i].matrix);
    }
    if (weights.joined) {
        weights.gate = join(uploader, (const Linear *)pairs, 2, experts, true);
    } else {
        weights.gate = join(uploader, gates, 1, experts, false);
        weights.up = join(uploader, ups, 1, experts, false);
    }
    weights.down = join(uploader, downs, 1, experts, false);
    return weights;
}

Weights weights_per_head(Uploader *uploader, const Matrix *matrix, int heads, int first, int step, int rows,
                         bool transposed) {
    Weights weights = {.n = matrix->cols, .k = rows, .heads = heads, .packed.code = CODE_BF16};
    if (!transposed) {
        weights.n = rows, weights.k = matrix->cols, weights.packed = packed_format(matrix);
        weights.orders = copy_orders(uploader->device, &(Linear){.matrix = matrix}, 1, 1);
    }
    weights.codes = 1U << weights.packed.code;
    size_t head_bytes = settle_tiles(&weights.packed, weights.n, weights.k);

    weights.packed.tiles = device_alloc(uploader->device, heads * head_bytes);
    for (int head = 0; head < heads; head++)
        upload_later(uploader, (Upload){matrix, first + head * step, rows, weights.packed,
                                        head * ROUND_UP(weights.n, TILE_ROWS), 1, transposed});
    return weights;
}

float *split_space_of(CudaDevice *device) {
    float *space = device_alloc(device, SPLIT_FLOATS * sizeof(float));
    if (space) cudaMemsetAsync(space, 0xFF, SPLIT_FLOATS * sizeof(float), device->gpu.stream);
    return space;
}

/* Heads with an order must lie end to end in x, so that each can count as a row. */
static void reorder(const Multiplier *multiplier, const Weights *weights, Matmul *product) {
    Matmul rows = *product;
    if (weights->heads) {
        CHECK(rows.x_head_step == rows.k && rows.x_stride == rows.k * weights->heads);
        rows.m *= weights->heads, rows.x_stride = rows.k;
    }
    launch_reorder(multiplier->gpu, &rows, weights->orders, multiplier->reordered);
    product->x = multiplier->reordered, product->x_rows = NULL;
    product->x_stride = product->k * MAX(weights->heads, 1);
}

Matmul product_with(const Multiplier *multiplier, const Weights *weights, Matmul product) {
    int heads = MAX(weights->heads, 1);
    product.weights = weights->packed, product.experts = weights->experts, product.bias = weights->bias;
    product.n = weights->n, product.k = weights->k, product.heads = weights->heads;
    product.expert_step = weights->expert_step, product.split = multiplier->split;
    if (!product.y_head_step) product.y_head_step = product.n;
    if (!product.x_head_step) product.x_head_step = product.k - weights->padding;
    if (!product.x_stride) product.x_stride = heads * product.x_head_step;
    if (!product.y_stride)
        product.y_stride = product.output == OUT_GLU ? product.n / 2 : heads * product.y_head_step;
    if (product.scale == 0) product.scale = 1;
    return product;
}

void multiply(const Multiplier *multiplier, const Weights *weights, Matmul product) {
    product = product_with(multiplier, weights, product);
    if (weights->orders) reorder(multiplier, weights, &product);
    for (unsigned codes = weights->codes; codes; codes &= codes - 1) {
        product.weights.code = __builtin_ctz(codes);
        bool forced = multiplier->tiling && can_take(*multiplier->tiling, product.k, product.experts);
        launch_tiled(multiplier->gpu, &product,
                     forced ? *multiplier->tiling : choose_tiling(multiplier->gpu, &product));
    }
}

void project(const Multiplier *multiplier, const Projection *projection, Matmul product) {
    for (int i = 0; i < projection->count; i++) product.y_stride += projection->parts[i].n;
    for (int i = 0; i < projection->count; i++) {
        multiply(multiplier, &projection->parts[i], product);
        product.y = (char *)product.y +
                    projection->parts[i].n * (product.output == OUT_F32 ? sizeof(float) : sizeof(Bf16));
    }
}

void multiply_gated(const Multiplier *multiplier, const MlpWeights *mlp, Matmul product) {
    product.output = mlp->joined ? OUT_GLU : OUT_BF16;
    multiply(multiplier, &mlp->gate, product);
    product.output = OUT_GATED;
    if (!mlp->joined) multiply(multiplier, &mlp->up, product);
}

void multiply_experts(const Multiplier *multiplier, const MlpWeights *experts, const Route *route,
                      const Bf16 *x, Bf16 *inner, Bf16 *out) {
    Matmul product = {.m = route->tokens * route->top_k,
                      .x = x,
                      .x_rows = route->x_rows,
                      .y = inner,
                      .runs = route->runs,
                      .used_runs = route->used_runs,
                      .run_count = route_max_runs(route),
                      .run_rows = route->run_rows};
    /* The copy engine cannot pick rows, and a block's own threads are slower at it. So long runs that many
     * blocks read are copied first. */
    if (route->run_rows >= 128 && experts->gate.n > 1024 && !experts->gate.orders) {
        launch_pick_rows(multiplier->gpu, x, experts->gate.k * sizeof *x, route->x_rows, route->places,
                         product.m, out);
        product.x = out, product.x_rows = NULL;
    }
    product.release_late = true;
    if (product.m >= route->expert_count)
        product.likely_experts = route->expert_count - route->experts_before - route->experts_after;
    multiply_gated(multiplier, experts, product);
    product.release_late = false, product.runs_ready = true, product.likely_experts = 0;
    product.x = inner, product.x_rows = NULL, product.y = out;
    multiply(multiplier, &experts->down, product);
}

bool is_plain_mlp(const MlpWeights *mlp) { return mlp->joined && !mlp->gate.orders && !mlp->down.orders; }

bool direct_experts_of(const MlpWeights *experts, DirectExperts *direct) {
    const Weights *up = &experts->gate, *down = &experts->down;
    direct->hidden = down->n, direct->inner = down->k;
    direct->up = (ExpertSet){up->experts, up->packed, up->expert_step};
    direct->down = (ExpertSet){down->experts, down->packed, down->expert_step};
    return is_plain_mlp(experts) && direct_experts_fit(down->n, down->k, direct->route.top_k);
}

void route_take_memory(Route *route, CudaDevice *device, size_t pairs) {
    route->choices = device_alloc(device, pairs * sizeof(int32_t));
    route->places = device_alloc(device, pairs * sizeof(int32_t));
    route->weights = device_alloc(device, pairs * sizeof(float));
    route->x_rows = device_alloc(device, pairs * sizeof(int32_t));
    route->runs = device_alloc(device, pairs * sizeof(ExpertRun));
    route->used_runs = device_alloc(device, sizeof(int32_t));
}
