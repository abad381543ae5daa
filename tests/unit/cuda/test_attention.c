/* Attention over shuffled pages against a sum in doubles. What no query may see is NaN. Needs a GPU. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "backend/cuda/kernels/flat_attention.h"
#include "backend/cuda/long_chunk.h"
#include "base/half.h"
#include "checkpoint/minifloat.h"
#include "cuda/gpu.h"

enum { PAGES = 23, STRETCH = 333, NOT_A_NUMBER = 0x7FC0 };

/* Rounding the weights, and the results after each stretch, stays below this share of a result's size. */
static const double TOLERANCE = 0.015;

typedef struct {
    int position, rows, window;
    bool fp8;
} Case;

static const Case CASES[] = {
    {0, 1, 0, false},      {1400, 1, 0, false},    {1029, 1, 130, false}, {0, 256, 0, false},
    {0, 700, 0, false},    {1100, 21, 0, false},   {901, 385, 0, false},  {0, 900, 1, false},
    {700, 515, 17, false}, {650, 700, 400, false}, {1400, 1, 0, true},    {1100, 21, 0, true},
    {650, 300, 400, true},
};

/* Each kind of tile is a path too. */
typedef enum { FIXED_SPLITS = TILE_KINDS, LONG_CHUNK } Path;

typedef struct {
    Attention attention; /* with the host's pointers */
    Case test;
    Bf16 *values; /* of the cache, whatever its type */
    int32_t pages[PAGES];
    size_t q_values, out_values;
} Problem;

static Bf16 random_value(uint64_t key) { return bf16_from_float((float)(mix64(key) >> 40) * 0x1p-23F - 1); }
static int first_seen(Case test, int row) {
    return test.window ? MAX(0, test.position + row - test.window + 1) : 0;
}

static Bf16 *record_of(const Problem *problem, int kv_head, int position) {
    const CacheView *cache = &problem->attention.cache;
    return problem->values + problem->pages[position / PAGE_TOKENS] * cache->page_step +
           (size_t)(kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * cache->record_values;
}

static Problem make_problem(AttentionShape shape, Case test) {
    int record = shape.latent ? shape.key_dim : 2 * shape.key_dim;
    Problem problem = {.test = test,
                       .q_values = (size_t)test.rows * shape.heads * shape.key_dim,
                       .out_values = (size_t)test.rows * shape.heads * shape.value_dim};
    CacheView cache = {NULL, (size_t)shape.kv_heads * PAGE_TOKENS * record, record, 0, test.fp8 ? 1 : 2};
    problem.values = xmalloc(PAGES * cache.page_step * sizeof(Bf16));
    cache.records = xmalloc(PAGES * cache.page_step * cache.value_bytes);
    Bf16 *q = xmalloc(problem.q_values * sizeof(Bf16));
    /* Scores have a deviation of 3, so a few positions decide each result. */
    problem.attention = (Attention){.shape = shape,
                                    .q = q,
                                    .q_stride = shape.heads * shape.key_dim,
                                    .score_scale = 9 / sqrtf((float)shape.key_dim),
                                    .window = test.window,
                                    .cache = cache};
    for (int i = 0; i < PAGES; i++) problem.pages[i] = (7 * i + 3) % PAGES;
    for (size_t i = 0; i < problem.q_values; i++) q[i] = random_value(~i);
    for (size_t i = 0; i < PAGES * cache.page_step; i++) problem.values[i] = NOT_A_NUMBER;
    for (int head = 0; head < shape.kv_heads; head++) {
        for (int position = first_seen(test, 0); position < test.position + test.rows; position++) {
            Bf16 *values = record_of(&problem, head, position);
            for (int i = 0; i < record; i++) values[i] = random_value(values + i - problem.values);
        }
    }
    if (!test.fp8) memcpy(cache.records, problem.values, PAGES * cache.page_step * sizeof(Bf16));
    for (size_t i = 0; test.fp8 && i < PAGES * cache.page_step; i++) {
        cache.records[i] = fp8_from_float(bf16_to_float(problem.values[i]));
        problem.values[i] = bf16_from_float(fp8_to_float(cache.records[i]));
    }
    return problem;
}

static void launch_tiles(CudaDevice *device, Attention attention, Case test, TileKind kind) {
    int size = attention_tile_queries(&attention.shape, kind),
        queries = test.rows * attention.shape.heads / attention.shape.kv_heads;
    QueryTile *tiles = xcalloc(queries, sizeof *tiles);
    for (int first = 0; first < queries; first += size)
        tiles[attention.tile_count++] = (QueryTile){0, 0, test.position, first, MIN(size, queries - first)};
    attention.tiles = device_copy(device, tiles, attention.tile_count * sizeof *tiles);
    attention.parts = device_alloc(device, attention_part_bytes(&device->gpu));
    attention.kind = kind;
    launch_attention(&device->gpu, &attention);
    free(tiles);
}

/* False if the GPU lacks that path. */
static bool run(const Problem *problem, const char *family, Path path, Bf16 *out) {
    CudaDevice device;
    Error error;
    assert_true(cuda_device_open(&device, &(CudaOptions){family, 0, path == FIXED_SPLITS}, &error));
    Attention attention = problem->attention;
    Case test = problem->test;
    bool runs = path != LONG_CHUNK || has_flat_attention(&device.gpu, attention.shape.key_dim);
    attention.q = device_copy(&device, attention.q, problem->q_values * sizeof(Bf16));
    attention.cache.records = device_copy(&device, attention.cache.records,
                                          PAGES * attention.cache.page_step * attention.cache.value_bytes);
    attention.slots = (Slots){.pages = device_copy(&device, problem->pages, sizeof problem->pages),
                              .groups = 1,
                              .table_pages = PAGES};
    attention.out = device_alloc(&device, problem->out_values * sizeof(Bf16));
    if (path != LONG_CHUNK) {
        launch_tiles(&device, attention, test, path == FIXED_SPLITS ? TILES_VERIFY : (TileKind)path);
    } else if (runs) {
        Stretch stretch = stretch_open(&device, &attention.shape, 0, STRETCH, test.rows);
        attend_long_chunk(&(Multiplier){.gpu = &device.gpu}, &stretch, &attention, NULL,
                          &(Entry){.position = test.position, .rows = test.rows}, 0);
    }
    cudaMemcpyAsync(out, attention.out, problem->out_values * sizeof(Bf16), cudaMemcpyDeviceToHost,
                    device.gpu.stream);
    if (!device_finish(&device, &error)) fail_msg("%s", error.message);
    cuda_device_close(&device);
    return runs;
}

static double query_error(const Problem *problem, int row, int head, const Bf16 *out) {
    const Attention *attention = &problem->attention;
    const AttentionShape *shape = &attention->shape;
    const Bf16 *q = attention->q + ((size_t)row * shape->heads + head) * shape->key_dim;
    double sums[MAX_LATENT_DIM] = {0}, total = 0, wrong = 0, size = 0;
    for (int position = first_seen(problem->test, row); position <= problem->test.position + row;
         position++) {
        const Bf16 *key = record_of(problem, head / (shape->heads / shape->kv_heads), position);
        const Bf16 *value = shape->latent ? key : key + shape->key_dim;
        double score = 0;
        for (int i = 0; i < shape->key_dim; i++) score += (double)bf16_to_float(q[i]) * bf16_to_float(key[i]);
        double weight = exp(score * attention->score_scale);
        total += weight;
        for (int i = 0; i < shape->value_dim; i++) sums[i] += weight * bf16_to_float(value[i]);
    }
    out += ((size_t)row * shape->heads + head) * shape->value_dim;
    for (int i = 0; i < shape->value_dim; i++) {
        wrong += pow(bf16_to_float(out[i]) - sums[i] / total, 2);
        size += pow(sums[i] / total, 2);
    }
    return sqrt(wrong / size);
}

/* Each row has one of its heads checked. */
static void check_path(const Problem *problem, const char *family, Path path) {
    Case test = problem->test;
    int heads = problem->attention.shape.heads;
    Bf16 *out = xmalloc(problem->out_values * sizeof(Bf16));
    bool ran = run(problem, family, path, out);
    for (int i = 0; ran && i < MAX(test.rows, heads); i++) {
        double error = query_error(problem, i % test.rows, i % heads, out);
        if (!(error < TOLERANCE))
            fail_msg("%s, path %d, row %d of %d from position %d, window %d: error %g", family, path,
                     i % test.rows, test.rows, test.position, test.window, error);
    }
    free(out);
}

static void check_shape(void **state) {
    for (const Case *test = CASES; test < CASES + COUNT_OF(CASES); test++) {
        Problem problem = make_problem(*(const AttentionShape *)*state, *test);
        for (Path path = 0; path <= LONG_CHUNK; path++)
            check_path(&problem, "auto", path), check_path(&problem, "mma", path);
        free((void *)problem.attention.q), free(problem.attention.cache.records), free(problem.values);
    }
}

int main(void) {
    if (!find_gpu()) return SKIPPED;
    const struct CMUnitTest tests[] = {
        {"narrow heads", check_shape, NULL, NULL, &(AttentionShape){false, 9, 3, 40, 40, 0, false}},
        {"heads of 128", check_shape, NULL, NULL, &(AttentionShape){false, 15, 5, 128, 128, 0, false}},
        {"heads of 256", check_shape, NULL, NULL, &(AttentionShape){false, 3, 3, 256, 256, 0, false}},
        {"latents", check_shape, NULL, NULL, &(AttentionShape){true, 19, 1, 576, 512, 0, false}},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
