/* Attention over shuffled pages against a sum in doubles. What no query may see is NaN. Needs a GPU. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "backend/cuda/executor.h"
#include "backend/cuda/plan/attention_tasks.h"
#include "base/half.h"
#include "checkpoint/minifloat.h"
#include "cuda/gpu.h"

enum { SHORT_SEGMENT = 333, NOT_A_NUMBER = 0x7FC0 };

/* Rounding the weights, and the results after each segment, stays below this share of a result's size. */
static const double TOLERANCE = 0.015;

typedef struct {
    int position, rows, window;
    bool fp8;
} Case;

/* The models' whole context. A long chunk there rounds its results after each of 13 segments. */
static const Case LONGEST = {.position = 202752 - 256, .rows = 256};
static const Case LAST_TOKEN = {.position = 202751, .rows = 1};

static const Case CASES[] = {
    {0, 1, 0, false},      {1400, 1, 0, false},    {1029, 1, 130, false}, {0, 256, 0, false},
    {0, 700, 0, false},    {1100, 21, 0, false},   {901, 385, 0, false},  {0, 900, 1, false},
    {700, 515, 17, false}, {650, 700, 400, false}, {1400, 1, 0, true},    {1100, 21, 0, true},
    {650, 300, 400, true},
};

/* Each kind of tile is a path too. */
typedef enum { FIXED_SPLITS = TILE_KINDS, LONG_CHUNK } Path;

typedef struct {
    AttentionOp attention; /* with the host's pointers */
    Case test;
    Bf16 *values; /* of the cache, whatever its type */
    int32_t *pages;
    int page_count;
    size_t q_values, out_values;
} Problem;

static Bf16 random_value(uint64_t key) { return bf16_from_float((float)(mix64(key) >> 40) * 0x1p-23F - 1); }
static int first_seen(Case test, int row) {
    return test.window ? MAX(0, test.position + row - test.window + 1) : 0;
}

static Bf16 *record_of(const Problem *problem, int kv_head, int position) {
    const CacheView *cache = &problem->attention.cache;
    return problem->values + problem->pages[position / KV_PAGE_TOKENS] * cache->page_step +
           (size_t)(kv_head * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS) * cache->record_values;
}

static Problem make_problem(AttentionShape shape, Case test) {
    int record = shape.latent ? shape.key_dim : 2 * shape.key_dim;
    int pages = CEIL_DIV(test.position + test.rows, KV_PAGE_TOKENS) + 1;
    pages += pages % 7 == 0; /* so that steps of 7 visit all */
    CacheView cache = {.page_step = (size_t)shape.kv_heads * KV_PAGE_TOKENS * record,
                       .record_values = record,
                       .value_bytes = test.fp8 ? 1 : 2};
    size_t values = pages * cache.page_step;
    Problem problem = {.test = test,
                       .values = xmalloc(values * sizeof(Bf16)),
                       .pages = xcalloc(pages, sizeof(int32_t)),
                       .page_count = pages,
                       .q_values = (size_t)test.rows * shape.heads * shape.key_dim,
                       .out_values = (size_t)test.rows * shape.heads * shape.value_dim};
    cache.records = xmalloc(values * cache.value_bytes);
    Bf16 *q = xmalloc(problem.q_values * sizeof(Bf16));
    /* TokenLogprobs have a deviation of 3, so a few positions decide each result. */
    problem.attention = (AttentionOp){.shape = shape,
                                      .q = {.id = BUFFER_QKV, .data = q, .elements = problem.q_values},
                                      .q_stride = shape.heads * shape.key_dim,
                                      .score_scale = 9 / sqrtf((float)shape.key_dim),
                                      .window = test.window,
                                      .cache = cache};
    for (int i = 0; i < pages; i++) problem.pages[i] = (7 * i + 3) % pages;
    for (size_t i = 0; i < problem.q_values; i++) q[i] = random_value(~i);
    for (size_t i = 0; i < values; i++) problem.values[i] = NOT_A_NUMBER;
    for (int head = 0; head < shape.kv_heads; head++) {
        for (int position = first_seen(test, 0); position < test.position + test.rows; position++) {
            Bf16 *own = record_of(&problem, head, position);
            for (int i = 0; i < record; i++) own[i] = random_value(own + i - problem.values);
        }
    }
    if (!test.fp8) memcpy(cache.records, problem.values, values * sizeof(Bf16));
    for (size_t i = 0; test.fp8 && i < values; i++) {
        cache.records[i] = fp8_from_float(bf16_to_float(problem.values[i]));
        problem.values[i] = bf16_from_float(fp8_to_float(cache.records[i]));
    }
    return problem;
}

static TileList place_tiles(CudaDevice *device, const AttentionShape *shape, Case test, TileKind kind) {
    int size = PAGED_TILES[choose_paged_tile(&device->gpu, shape, kind)].queries;
    int queries = test.rows * shape->heads / shape->kv_heads;
    QueryTile *tiles = xcalloc(queries, sizeof *tiles);
    TileList list = {.overlap = true};
    for (int first = 0; first < queries; first += size)
        tiles[list.count++] =
            (QueryTile){.position = test.position, .first = first, .count = MIN(size, queries - first)};
    list.tiles = copy_to_gpu(device, tiles, list.count * sizeof *tiles);
    free(tiles);
    return list;
}

/* Plans twice: to size the scratch, and to use it. Returns the kernel that attended. */
static TaskKind attend(CudaDevice *device, const AttentionOp *attention, Case test, Path path) {
    TileKind kind = path < FIXED_SPLITS ? (TileKind)path : TILES_VERIFY;
    TileList tiles = place_tiles(device, &attention->shape, test, kind);
    LongChunk chunk = {.entry = &(Entry){.position = test.position, .rows = test.rows},
                       .segment_positions =
                           test.position > SEGMENT_POSITIONS ? SEGMENT_POSITIONS : SHORT_SEGMENT};
    Allocator allocator = device_allocator(device);
    ScratchLayout scratch = {0};
    TaskList list = {0};
    for (int round = 0; round < 2; round++) {
        if (round) scratch_place(&scratch, &allocator);
        Planner planner = planner_start(&device->gpu, &scratch, &list);
        planner.beginning = BUFFER_BIT(attention->q.id) | BUFFER_BIT(attention->out.id);
        if (path == LONG_CHUNK)
            plan_long_chunk(&planner, attention, chunk);
        else
            plan_paged_attention(&planner, attention, tiles, kind, test.rows, 0);
        planner_finish(&planner, &(Workspaces){.guard = device->guard});
    }
    executor_run(&(Executor){.device = device}, &list, 0, list.count);
    TaskKind kernel = list.tasks[path == LONG_CHUNK].kind;
    free(list.tasks);
    return kernel;
}

/* False if the GPU lacks that path. */
static bool run(const Problem *problem, GpuOptions options, Path path, Bf16 *out) {
    CudaDevice device;
    Error error;
    options.invariant = path == FIXED_SPLITS;
    assert_true(cuda_device_open(&device, &(CudaOptions){.gpu = options}, &error));
    AttentionOp attention = problem->attention;
    bool runs = path != LONG_CHUNK || has_contiguous_attention(&device.gpu, attention.shape.key_dim);
    if (runs) {
        size_t cache_bytes = problem->page_count * attention.cache.page_step * attention.cache.value_bytes;
        size_t out_bytes = problem->out_values * sizeof(Bf16);
        attention.q.data = copy_to_gpu(&device, attention.q.data, problem->q_values * sizeof(Bf16));
        attention.cache.records = copy_to_gpu(&device, attention.cache.records, cache_bytes);
        attention.slots =
            (GpuSlots){.pages = copy_to_gpu(&device, problem->pages, problem->page_count * sizeof(int32_t)),
                       .groups = 1,
                       .table_pages = problem->page_count};
        attention.out = (View){.id = BUFFER_ATTENTION_OUT,
                               .data = device_alloc(&device, out_bytes),
                               .elements = problem->out_values};
        TaskKind contiguous = device.gpu.wgmma ? TASK_CONTIGUOUS_WGMMA : TASK_CONTIGUOUS_MMA;
        assert_int_equal(attend(&device, &attention, problem->test, path),
                         path == LONG_CHUNK ? contiguous : TASK_PAGED_ATTENTION);
        copy_from_gpu(&device, out, attention.out.data, out_bytes);
    }
    cuda_device_close(&device);
    return runs;
}

static double query_error(const Problem *problem, int row, int head, const Bf16 *out) {
    const AttentionOp *attention = &problem->attention;
    const AttentionShape *shape = &attention->shape;
    const Bf16 *q = (const Bf16 *)attention->q.data + ((size_t)row * shape->heads + head) * shape->key_dim;
    double sums[MAX_LATENT_DIM] = {0};
    double total = 0, wrong = 0, size = 0;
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

/* Each row has one of its heads checked, or at a long context a few rows spread over all. */
static void check_path(const Problem *problem, GpuOptions options, Path path) {
    enum { LONG_CONTEXT_CHECKS = 4 };
    Case test = problem->test;
    int heads = problem->attention.shape.heads;
    int count = MAX(test.rows, heads);
    int step = test.position > SEGMENT_POSITIONS ? CEIL_DIV(count, LONG_CONTEXT_CHECKS) : 1;
    Bf16 *out = xmalloc(problem->out_values * sizeof(Bf16));
    bool ran = run(problem, options, path, out);
    for (int i = count - 1; ran && i >= 0; i -= step) {
        double error = query_error(problem, i % test.rows, i % heads, out);
        if (!(error < TOLERANCE))
            fail_msg("%s, path %d, row %d of %d from position %d, window %d: error %g", options.kernel, path,
                     i % test.rows, test.rows, test.position, test.window, error);
    }
    free(out);
}

static void check_case(const AttentionShape *shape, Case test) {
    Problem problem = make_problem(*shape, test);
    for (Path path = 0; path <= LONG_CHUNK; path++) {
        check_path(&problem, (GpuOptions){.kernel = "auto"}, path);
        check_path(&problem, (GpuOptions){.kernel = "mma", .imitated_shared_bytes = 100 * 1024}, path);
    }
    free(problem.attention.q.data);
    free(problem.attention.cache.records);
    free(problem.values);
    free(problem.pages);
}

static void check_shape(void **state) {
    for (size_t i = 0; i < COUNT_OF(CASES); i++) check_case(*state, CASES[i]);
}

static void check_longest_context(void **state) {
    (void)state;
    check_case(&(AttentionShape){.heads = 2, .kv_heads = 1, .key_dim = 256, .value_dim = 256}, LONGEST);
    check_case(
        &(AttentionShape){.latent = true, .heads = 20, .kv_heads = 1, .key_dim = 576, .value_dim = 512},
        LAST_TOKEN);
}

/* An argument such as "latents" picks cases, which helps under a slow sanitizer. */
int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    if (!find_gpu()) return status_without_gpu();
    AttentionShape narrow = {.heads = 9, .kv_heads = 3, .key_dim = 40, .value_dim = 40};
    AttentionShape usual = {.heads = 15, .kv_heads = 5, .key_dim = 128, .value_dim = 128};
    AttentionShape wide = {.heads = 3, .kv_heads = 3, .key_dim = 256, .value_dim = 256};
    AttentionShape latent = {.latent = true, .heads = 19, .kv_heads = 1, .key_dim = 576, .value_dim = 512};
    const struct CMUnitTest tests[] = {
        {.name = "narrow heads", .test_func = check_shape, .initial_state = &narrow},
        {.name = "heads of 128", .test_func = check_shape, .initial_state = &usual},
        {.name = "heads of 256", .test_func = check_shape, .initial_state = &wide},
        {.name = "latents", .test_func = check_shape, .initial_state = &latent},
        {.name = "202,752 positions", .test_func = check_longest_context},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
