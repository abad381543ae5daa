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
    CacheType type;
    int sms; /* to plan for, instead of the GPU's; or 0 */
} Case;

/* The models' whole context. A long chunk there rounds its results after each of 13 segments. */
static const Case LONGEST = {.position = 202752 - 256, .rows = 256};
static const Case LAST_TOKEN = {.position = 202751, .rows = 1};

static const Case CASES[] = {
    {.position = 0, .rows = 1},
    {.position = 1400, .rows = 1},
    {.position = 1029, .rows = 1, .window = 130},
    {.position = 0, .rows = 256},
    {.position = 0, .rows = 700},
    {.position = 1100, .rows = 21},
    {.position = 901, .rows = 385},
    {.position = 0, .rows = 900, .window = 1},
    {.position = 700, .rows = 515, .window = 17},
    {.position = 650, .rows = 700, .window = 400},
    {.position = 2367, .rows = 4},
    {.position = 2300, .rows = 7, .window = 1000},
    {.position = 2400, .rows = 130},
};

/* For each 8-bit type. */
static const Case CODE_CASES[] = {
    {.rows = 1},
    {.position = 1400, .rows = 1},
    {.position = 1100, .rows = 21},
    {.position = 2300, .rows = 7, .window = 1000},
    {.position = 650, .rows = 300, .window = 400},
    {.position = 2400, .rows = 130},
};

typedef struct {
    enum { ALIKE, LISTED, INVARIANT, LONG_CHUNK } splits;
    TileKind kind;
} Path;

static const Path PATHS[] = {
    {.splits = ALIKE, .kind = TILES_DECODE},
    {.splits = LISTED, .kind = TILES_DECODE},
    {.splits = ALIKE, .kind = TILES_VERIFY},
    {.splits = LISTED, .kind = TILES_VERIFY + 1},
    {.splits = ALIKE, .kind = TILES_VERIFY + MAX_DRAFTS - 1},
    {.splits = LISTED, .kind = TILES_PREFILL},
    {.splits = INVARIANT, .kind = TILES_VERIFY},
    {.splits = LONG_CHUNK},
};

typedef struct {
    AttentionShape shape;
    AttentionOp attention; /* with the host's pointers */
    Case test;
    Bf16 *values; /* of the cache, whatever its type */
    int32_t *pages;
    int page_count;
    size_t q_values, out_values;
    double *expected; /* [checked query][value_dim] */
} Problem;

/* A bit for each PagedTileId that ran, and whether the last wave of a long chunk was ever split. */
static unsigned reached_tiles;
static bool reached_contiguous_merge;

static Bf16 random_value(uint64_t key) { return bf16_from_float((float)(mix64(key) >> 40) * 0x1p-23F - 1); }
static int first_seen(Case test, int row) {
    return test.window ? MAX(0, test.position + row - test.window + 1) : 0;
}

static Bf16 *record_of(const Problem *problem, int kv_head, int position) {
    const CacheView *cache = &problem->attention.cache;
    return problem->values + problem->pages[position / KV_PAGE_TOKENS] * cache->page_step +
           (size_t)(kv_head * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS) * cache->record_values;
}

/* Each part of each record gets another scale, and the values become what its codes then stand for. */
static void encode_int8(Problem *problem) {
    const CacheView *cache = &problem->attention.cache;
    for (size_t page = 0; page < problem->page_count * cache->page_step; page += cache->page_step) {
        Bf16 *scales = (Bf16 *)(cache->records + page + cache->scales_at);
        for (int i = 0; i < cache->scales_at; i++) {
            int part = i / cache->record_values * 2 + (i % cache->record_values >= cache->first_part);
            Bf16 *value = &problem->values[page + i];
            float scale = (1 + bf16_to_float(random_value(page + part)) / 2) / INT8_MAX;
            cache->records[page + i] = (uint8_t)mix64(page + i);
            scales[part] = *value == NOT_A_NUMBER ? NOT_A_NUMBER : bf16_from_float(scale);
            *value = bf16_from_float((float)(cache->records[page + i] - INT8_CACHE_ZERO) *
                                     bf16_to_float(scales[part]));
        }
    }
}

static Problem make_problem(AttentionShape shape, Case test) {
    int record = shape.latent ? shape.key_dim : 2 * shape.key_dim;
    int pages = CEIL_DIV(test.position + test.rows, KV_PAGE_TOKENS) + 1;
    pages += pages % 7 == 0; /* so that steps of 7 visit all */
    int records = shape.kv_heads * KV_PAGE_TOKENS;
    bool scaled = test.type == CACHE_INT8;
    CacheView cache = {.page_step = (size_t)records * (record + scaled * INT8_CACHE_SCALE_BYTES),
                       .record_values = record,
                       .value_bytes = test.type == CACHE_WIDE ? 2 : 1,
                       .first_part = shape.value_dim,
                       .scales_at = scaled * records * record};
    size_t values = pages * cache.page_step;
    Problem problem = {.shape = shape,
                       .test = test,
                       .values = xmalloc(values * sizeof(Bf16)),
                       .pages = xcalloc(pages, sizeof(int32_t)),
                       .page_count = pages,
                       .q_values = (size_t)test.rows * shape.heads * shape.key_dim,
                       .out_values = (size_t)test.rows * shape.heads * shape.value_dim};
    cache.records = xmalloc(values * cache.value_bytes);
    Bf16 *q = xmalloc(problem.q_values * sizeof(Bf16));
    /* Scores have a deviation of 3, so a few positions decide each result. */
    problem.attention = (AttentionOp){.q = {.id = BUFFER_QKV, .data = q, .elements = problem.q_values},
                                      .q_stride = shape.heads * shape.key_dim,
                                      .score_scale = 9 / sqrtf((float)shape.key_dim),
                                      .window = test.window,
                                      .cache = cache};
    for (int i = 0; i < pages; i++) problem.pages[i] = (7 * i + 3) % pages;
    for (size_t i = 0; i < problem.q_values; i++) q[i] = random_value(~i);
    for (size_t i = 0; i < values; i++) problem.values[i] = NOT_A_NUMBER;
    for (int head = 0; head < shape.kv_heads; head++) {
        /* A page that the window has partly left still holds what was stored in it. */
        int first = first_seen(test, 0) / KV_PAGE_TOKENS * KV_PAGE_TOKENS;
        for (int position = first; position < test.position + test.rows; position++) {
            Bf16 *own = record_of(&problem, head, position);
            for (int i = 0; i < record; i++) own[i] = random_value(own + i - problem.values);
        }
    }
    if (scaled) encode_int8(&problem);
    if (test.type == CACHE_WIDE) memcpy(cache.records, problem.values, values * sizeof(Bf16));
    for (size_t i = 0; test.type == CACHE_FP8 && i < values; i++) {
        cache.records[i] = fp8_from_float(bf16_to_float(problem.values[i]));
        problem.values[i] = bf16_from_float(fp8_to_float(cache.records[i]));
    }
    return problem;
}

static TileList place_tiles(CudaDevice *device, const AttentionKind *attention, Case test, Path path) {
    TileChoice choice = attention->tiles[path.kind];
    PagedTile shape = PAGED_TILES[choice.id];
    int group = attention->shape.heads / attention->shape.kv_heads;
    int queries = test.rows * group;
    QueryTile *tiles = xcalloc(queries, sizeof *tiles);
    TileLength *lengths = xcalloc(queries, sizeof *lengths);
    TileList list = {.overlap = true};
    for (int first = 0; first < queries; first += shape.queries, list.count++) {
        tiles[list.count] = (QueryTile){
            .position = test.position, .first = first, .count = MIN(shape.queries, queries - first)};
        /* Without regard to the window, so that some splits have no stage. */
        lengths[list.count] =
            (TileLength){.tile = list.count, .stages = (test.position + first / group) / shape.positions + 1};
    }
    list.tiles = copy_to_gpu(device, tiles, list.count * sizeof *tiles);

    /* Each list ends with a record of padding. */
    size_t room = list.count + MAX_SPLIT_WAVES * choice.wave + 1;
    TileSplit *records = xcalloc(2 * room, sizeof *records);
    choose_kv_splits(lengths, list.count, choice.wave, max_split_waves(&attention->shape), INT32_MAX);
    SplitLists lists = {.work_count = list_kv_splits(lengths, list.count, records) + 1,
                        .merge_count = list_kv_merges(lengths, list.count, records + room) + 1,
                        .usual_splits = 2};
    lists.work = copy_to_gpu(device, records, 2 * room * sizeof *records);
    lists.merges = lists.work + room;
    if (path.splits == LISTED) list.splits[0] = lists;
    free(records);
    free(lengths);
    free(tiles);
    return list;
}

/* Plans twice: to size the scratch, and to use it. */
static void attend(CudaDevice *device, const AttentionOp *attention, Case test, Path path) {
    TileList tiles = place_tiles(device, attention->kind, test, path);
    LongChunk chunk = {.entry = &(Entry){.position = test.position, .rows = test.rows},
                       .segment_positions = test.position > 2000 ? SEGMENT_POSITIONS : SHORT_SEGMENT};
    Allocator allocator = device_allocator(device);
    ScratchLayout scratch = {0};
    TaskList list = {0};
    for (int round = 0; round < 2; round++) {
        if (round) scratch_place(&scratch, &allocator);
        Planner planner = planner_start(&device->gpu, &scratch, &list);
        planner.beginning = BUFFER_BIT(attention->q.id) | BUFFER_BIT(attention->out.id);
        if (path.splits == LONG_CHUNK)
            plan_long_chunk(&planner, attention, chunk);
        else
            plan_paged_attention(&planner, attention, &tiles, path.kind, test.rows, 0);
        planner_finish(&planner, &(Workspaces){.guard = device->guard});
    }
    executor_run(&(Executor){.device = device}, &list, 0, list.count);
    if (path.splits == LONG_CHUNK)
        assert_int_equal(list.tasks[1].kind, device->gpu.wgmma ? TASK_CONTIGUOUS_WGMMA : TASK_CONTIGUOUS_MMA);
    else
        reached_tiles |= 1U << list.tasks[0].paged_attention.tile;
    reached_contiguous_merge |= list.count > 2 && list.tasks[2].kind == TASK_CONTIGUOUS_MERGE;
    free(list.tasks);
}

/* False if the GPU lacks that path. */
static bool run(const Problem *problem, GpuOptions options, Path path, Bf16 *out) {
    CudaDevice device;
    Error error;
    options.invariant = path.splits == INVARIANT;
    assert_true(cuda_device_open(&device, &(CudaOptions){.gpu = options}, &error));
    if (problem->test.sms) device.gpu.sms = problem->test.sms;
    AttentionKind kind =
        choose_attention(&device.gpu, problem->shape, 0, &(Limits){.cache_type = problem->test.type});
    AttentionOp attention = problem->attention;
    attention.kind = &kind;
    bool runs = path.splits != LONG_CHUNK || has_contiguous_attention(&device.gpu, kind.shape.key_dim);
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
        attend(&device, &attention, problem->test, path);
        copy_from_gpu(&device, out, attention.out.data, out_bytes);
    }
    cuda_device_close(&device);
    return runs;
}

static void attend_in_doubles(const Problem *problem, int row, int head, double *sums) {
    const AttentionOp *attention = &problem->attention;
    const AttentionShape *shape = &problem->shape;
    const Bf16 *q = (const Bf16 *)attention->q.data + ((size_t)row * shape->heads + head) * shape->key_dim;
    double total = 0;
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
    for (int i = 0; i < shape->value_dim; i++) sums[i] /= total;
}

/* Each row has one of its heads checked, or at a long context a few rows spread over all. Query i is the row
 * i % rows and the head i % heads, and the last is always among them. */
static int query_count(const Problem *problem) { return MAX(problem->test.rows, problem->shape.heads); }

static int query_step(const Problem *problem) {
    enum { LONG_CONTEXT_CHECKS = 4 };
    return problem->test.position > SEGMENT_POSITIONS ? CEIL_DIV(query_count(problem), LONG_CONTEXT_CHECKS)
                                                      : 1;
}

static void check_path(const Problem *problem, GpuOptions options, size_t path) {
    Case test = problem->test;
    int heads = problem->shape.heads;
    size_t dim = problem->shape.value_dim;
    Bf16 *out = xmalloc(problem->out_values * sizeof(Bf16));
    bool ran = run(problem, options, PATHS[path], out);
    for (int i = query_count(problem) - 1; ran && i >= 0; i -= query_step(problem)) {
        const Bf16 *own = out + ((size_t)(i % test.rows) * heads + i % heads) * dim;
        double wrong = 0;
        double size = 0;
        for (size_t j = 0; j < dim; j++) {
            wrong += pow(bf16_to_float(own[j]) - problem->expected[i * dim + j], 2);
            size += pow(problem->expected[i * dim + j], 2);
        }
        if (!(sqrt(wrong / size) < TOLERANCE))
            fail_msg("%s, cache %s, path %zu, row %d of %d from position %d, window %d: error %g",
                     options.kernel, cache_type_name(test.type), path, i % test.rows, test.rows,
                     test.position, test.window, sqrt(wrong / size));
    }
    free(out);
}

static void check_case(const AttentionShape *shape, Case test) {
    Problem problem = make_problem(*shape, test);
    size_t dim = shape->value_dim;
    problem.expected = xcalloc(query_count(&problem) * dim, sizeof(double));
    for (int i = query_count(&problem) - 1; i >= 0; i -= query_step(&problem))
        attend_in_doubles(&problem, i % test.rows, i % shape->heads, problem.expected + i * dim);
    for (size_t path = 0; path < COUNT_OF(PATHS); path++) {
        check_path(&problem, (GpuOptions){.kernel = "auto"}, path);
        check_path(&problem, (GpuOptions){.kernel = "mma", .imitated_shared_bytes = 100 * 1024}, path);
    }
    free(problem.expected);
    free(problem.attention.q.data);
    free(problem.attention.cache.records);
    free(problem.values);
    free(problem.pages);
}

static void check_shape(void **state) {
    for (size_t i = 0; i < COUNT_OF(CASES); i++) check_case(*state, CASES[i]);
}

static void check_codes(void **state) {
    for (size_t i = 0; i < 2 * COUNT_OF(CODE_CASES); i++) {
        Case test = CODE_CASES[i / 2];
        test.type = i % 2 ? CACHE_INT8 : CACHE_FP8;
        check_case(*state, test);
    }
}

/* Small enough for racecheck. With so few SMs there are few splits, so the kernels go round their rings. */
static void check_short_lap(void **state) {
    check_case(*state, (Case){.position = 600, .rows = 7, .sms = 8});
}

static void check_short_lap_of_codes(void **state) {
    check_case(*state, (Case){.position = 600, .rows = 7, .type = CACHE_INT8, .sms = 8});
}

static void check_longest_context(void **state) {
    (void)state;
    check_case(&(AttentionShape){.heads = 2, .kv_heads = 1, .key_dim = 256, .value_dim = 256}, LONGEST);
    check_case(
        &(AttentionShape){.latent = true, .heads = 20, .kv_heads = 1, .key_dim = 576, .value_dim = 512},
        LAST_TOKEN);
}

/* After all the others. Only Hopper has every kernel. */
static void check_all_kernels_ran(void **state) {
    (void)state;
    assert_true(reached_contiguous_merge);
    if (!(reached_tiles >> PAGED_LATENT_64_WGMMA)) skip();
    assert_int_equal(reached_tiles, (1U << COUNT_OF(PAGED_TILES)) - 1);
}

/* An argument such as "latents" picks cases, which helps under a slow sanitizer. */
int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    if (!find_gpu()) return status_without_gpu();
    AttentionShape narrow = {.heads = 9, .kv_heads = 3, .key_dim = 40, .value_dim = 40};
    AttentionShape usual = {.heads = 15, .kv_heads = 5, .key_dim = 128, .value_dim = 128};
    AttentionShape wide = {.heads = 4, .kv_heads = 2, .key_dim = 256, .value_dim = 256};
    AttentionShape latent = {.latent = true, .heads = 19, .kv_heads = 1, .key_dim = 576, .value_dim = 512};
    const struct CMUnitTest tests[] = {
        {.name = "narrow heads", .test_func = check_shape, .initial_state = &narrow},
        {.name = "heads of 128", .test_func = check_shape, .initial_state = &usual},
        {.name = "heads of 256", .test_func = check_shape, .initial_state = &wide},
        {.name = "latents", .test_func = check_shape, .initial_state = &latent},
        {.name = "8 bits, narrow heads", .test_func = check_codes, .initial_state = &narrow},
        {.name = "8 bits, heads of 128", .test_func = check_codes, .initial_state = &usual},
        {.name = "8 bits, heads of 256", .test_func = check_codes, .initial_state = &wide},
        {.name = "8 bits, latents", .test_func = check_codes, .initial_state = &latent},
        {.name = "short lap, heads of 128", .test_func = check_short_lap, .initial_state = &usual},
        {.name = "short lap, heads of 256", .test_func = check_short_lap, .initial_state = &wide},
        {.name = "short lap, latents", .test_func = check_short_lap, .initial_state = &latent},
        {.name = "short lap of 8 bits, heads of 128",
         .test_func = check_short_lap_of_codes,
         .initial_state = &usual},
        {.name = "short lap of 8 bits, latents",
         .test_func = check_short_lap_of_codes,
         .initial_state = &latent},
        {.name = "202,752 positions", .test_func = check_longest_context},
        {.name = "all kernels ran", .test_func = check_all_kernels_ran},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
