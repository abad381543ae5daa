/* The kernels of sparse attention against sums in doubles. Each is held against what the one before it really
 * wrote, so that no rounding can tip a choice. Needs a GPU. */
#include <math.h>
#include <string.h>

#include "backend/cuda/kernels/sparse/sparse.h"
#include "base/half.h"
#include "checkpoint/minifloat.h"
#include "cuda/gpu.h"
#include "cuda/random_values.h"

/* The rows are the last of one sequence. Its pages lie in reverse order, full of random values. */
enum { ROWS = 37, DRAFTS = 3 };

typedef struct {
    int positions, latent, heads;
    int index_heads, index_dim, block_shift, top_blocks;
    int value_bytes, splits, choose_threads;
    bool ties; /* there are only a few different pooled keys */
} Case;

typedef struct {
    Case test;
    int pages, blocks, input_stride;
    size_t page_values;
    uint8_t *cache;
    float *inputs;
    CudaDevice device;
    SparseRows rows;
    const float *gpu_inputs;
} Problem;

static Bf16 *random_bf16s(uint64_t seed, int count) {
    Bf16 *values = xcalloc(count, sizeof *values);
    for (int i = 0; i < count; i++) values[i] = bf16_from_float(uniform(seed << 32 | i));
    return values;
}

static int position_of(const Problem *problem, int row) { return problem->test.positions - ROWS + row; }

static int complete_blocks(const Problem *problem, int row) {
    return (position_of(problem, row) + 1) >> problem->test.block_shift;
}

static int page_of(const Problem *problem, int position) {
    return problem->pages - 1 - position / KV_PAGE_TOKENS;
}

/* These two count values from the start of the cache. */
static size_t latent_at(const Problem *problem, int position) {
    return page_of(problem, position) * problem->page_values +
           (size_t)(position % KV_PAGE_TOKENS) * problem->test.latent;
}

static size_t pooled_at(const Problem *problem, int block) {
    const Case *test = &problem->test;
    int position = block << test->block_shift;
    return page_of(problem, position) * problem->page_values + (size_t)KV_PAGE_TOKENS * test->latent +
           (size_t)(position % KV_PAGE_TOKENS >> test->block_shift) * test->index_dim;
}

static double cached(const Problem *problem, size_t at) {
    if (problem->test.value_bytes == 2) return bf16_to_float(((const Bf16 *)problem->cache)[at]);
    return fp8_to_float(problem->cache[at]);
}

static size_t cache_bytes(const Problem *problem) {
    return problem->pages * problem->page_values * problem->test.value_bytes;
}

static void fill_cache(Problem *problem) {
    const Case *test = &problem->test;
    problem->cache = xmalloc(cache_bytes(problem));
    for (size_t i = 0; i < problem->pages * problem->page_values; i++) {
        if (test->value_bytes == 2)
            ((Bf16 *)problem->cache)[i] = bf16_from_float(uniform(i));
        else
            problem->cache[i] = mix64(i) & 0xBF; /* below 2 in magnitude */
    }
    for (int block = 5; test->ties && block < problem->blocks; block++)
        memcpy(problem->cache + pooled_at(problem, block) * test->value_bytes,
               problem->cache + pooled_at(problem, block % 5) * test->value_bytes,
               (size_t)test->index_dim * test->value_bytes);
}

static int open_problem(void **state) {
    Problem *problem = xcalloc(1, sizeof *problem);
    const Case test = problem->test = *(const Case *)*state;
    CudaDevice *device = &problem->device;
    Error error;
    *state = problem;
    problem->pages = CEIL_DIV(test.positions, KV_PAGE_TOKENS);
    problem->blocks = test.positions >> test.block_shift;
    problem->page_values = (size_t)KV_PAGE_TOKENS * (test.latent + (test.index_dim >> test.block_shift));
    problem->input_stride = 2 * test.index_dim + ROUND_UP(test.index_heads, 4);
    problem->inputs = random_floats(1, ROWS * problem->input_stride, 0, 1);
    fill_cache(problem);
    assert_true(cuda_device_open(device, &(CudaOptions){0}, &error));

    BatchRow rows[ROWS];
    for (int row = 0; row < ROWS; row++) rows[row] = (BatchRow){.position = position_of(problem, row)};
    int32_t *pages = xcalloc(problem->pages, sizeof *pages);
    for (int i = 0; i < problem->pages; i++) pages[i] = page_of(problem, i * KV_PAGE_TOKENS);
    problem->rows =
        (SparseRows){.rows = copy_to_gpu(device, rows, sizeof rows),
                     .count = ROWS,
                     .slots = {.pages = copy_to_gpu(device, pages, problem->pages * sizeof *pages),
                               .groups = 1,
                               .table_pages = problem->pages},
                     .cache = {.records = copy_to_gpu(device, problem->cache, cache_bytes(problem)),
                               .page_step = problem->page_values,
                               .record_values = test.latent,
                               .value_bytes = test.value_bytes},
                     .heads = test.index_heads,
                     .dim = test.index_dim,
                     .block_shift = test.block_shift,
                     .top_blocks = test.top_blocks};
    problem->gpu_inputs = copy_to_gpu(device, problem->inputs, sizeof(float) * ROWS * problem->input_stride);
    free(pages);
    return 0;
}

static int close_problem(void **state) {
    Problem *problem = *state;
    cuda_device_close(&problem->device);
    free(problem->cache);
    free(problem->inputs);
    free(problem);
    return 0;
}

static Launch launch_of(const Problem *problem, int x, int y, int threads) {
    return (Launch){.grid = {x, y, 1}, .threads = threads, .stream = problem->device.streams[MAIN_STREAM]};
}

static void expect_near(const char *what, int row, double found, double expected, double tolerance) {
    if (!(fabs(found - expected) <= tolerance))
        fail_msg("%s of row %d: %g, expected %g", what, row, found, expected);
}

/* `weights` are the norm's, its bias, and the gates' biases. */
static double pooled_value(const Problem *problem, const float *weights, int first_row, int channel) {
    int dim = problem->test.index_dim;
    double sum = 0, total = 0;
    for (int j = 0; j < 1 << problem->test.block_shift; j++) {
        const float *key = problem->inputs + (first_row + j) * problem->input_stride;
        double mean = 0, variance = 0;
        for (int c = 0; c < dim; c++) mean += (double)key[c] / dim;
        for (int c = 0; c < dim; c++) variance += pow(key[c] - mean, 2) / dim;
        double share = exp((double)key[dim + channel] + weights[(2 + j) * dim + channel]);
        sum += share *
               ((key[channel] - mean) / sqrt(variance + 1e-6) * weights[channel] + weights[dim + channel]);
        total += share;
    }
    return sum / total;
}

/* In steps of many lengths. Each runs on into drafts, which the next one runs again. */
static void check_pooling(Problem *problem) {
    static const int LENGTHS[] = {1, 1, 2, 9, 3, 1};
    CudaDevice *device = &problem->device;
    int dim = problem->test.index_dim, tokens = 1 << problem->test.block_shift;
    float *weights = random_floats(2, (2 + tokens) * dim, 0, 1);
    const float *placed = copy_to_gpu(device, weights, sizeof(float) * (2 + tokens) * dim);
    PoolKeys pool = {.rows = problem->rows,
                     .input_stride = problem->input_stride,
                     .norm = {NORM_LAYER, placed, 1e-6F},
                     .bias = placed + dim,
                     .gate_bias = placed + 2 * dim,
                     .rings = device_alloc(device, sizeof(float) * (tokens + DRAFTS) * 2 * dim),
                     .ring_rows = tokens + DRAFTS};
    for (int row = 0, i = 0; row < ROWS; row += LENGTHS[i++ % COUNT_OF(LENGTHS)]) {
        pool.rows.rows = problem->rows.rows + row;
        pool.rows.count = MIN(LENGTHS[i % COUNT_OF(LENGTHS)] + i % (DRAFTS + 1), ROWS - row);
        pool.inputs = problem->gpu_inputs + row * problem->input_stride;
        Launch launch = launch_of(problem, pool.rows.count, 1, WARP_THREADS);
        launch_pool_keys(&launch, &pool);
    }
    copy_from_gpu(device, problem->cache, problem->rows.cache.records, cache_bytes(problem));
    for (int row = 0; row + tokens <= ROWS; row++) {
        int position = position_of(problem, row);
        for (int c = 0; position % tokens == 0 && c < dim; c++) {
            double expected = pooled_value(problem, weights, row, c);
            expect_near("a pooled key", row, cached(problem, pooled_at(problem, position / tokens) + c),
                        expected, (problem->test.value_bytes == 1 ? 0.07 : 0.005) * fabs(expected) + 0.002);
        }
    }
    free(weights);
}

/* Returns the scores on the GPU, and copies them to `found`. */
static const float *check_scores(Problem *problem, float *found) {
    CudaDevice *device = &problem->device;
    int dim = problem->test.index_dim, heads = problem->test.index_heads;
    size_t bytes = sizeof(float) * ROWS * problem->blocks;
    Bf16 *q = random_bf16s(3, ROWS * heads * dim);
    ScoreBlocks score = {.rows = problem->rows,
                         .block_rows = SCORE_MAX_ROWS,
                         .q = copy_to_gpu(device, q, sizeof(Bf16) * ROWS * heads * dim),
                         .head_weights = problem->gpu_inputs + 2 * dim,
                         .weight_stride = problem->input_stride,
                         .scale = 0.5F,
                         .scores = device_alloc(device, bytes),
                         .score_stride = problem->blocks};
    Launch launch = launch_of(problem, 3, CEIL_DIV(ROWS, SCORE_MAX_ROWS), SCORE_WARPS * WARP_THREADS);
    launch_score_blocks(&launch, &score);
    copy_from_gpu(device, found, score.scores, bytes);
    for (int row = 0; row < ROWS; row++) {
        int count = complete_blocks(problem, row);
        for (int block = count - 1; count > problem->test.top_blocks && block >= 0;
             block -= 1 + count / 300) {
            size_t key = pooled_at(problem, block);
            double sum = 0;
            for (int head = 0; head < heads; head++) {
                double dot = 0;
                for (int c = 0; c < dim; c++)
                    dot += bf16_to_float(q[(row * heads + head) * dim + c]) * cached(problem, key + c);
                sum += problem->inputs[row * problem->input_stride + 2 * dim + head] * fmax(dot, 0);
            }
            expect_near("a score", row, found[row * problem->blocks + block], score.scale * sum, 1e-3);
        }
    }
    free(q);
    return score.scores;
}

static int descending(const void *a, const void *b) {
    float first = *(const float *)a, second = *(const float *)b;
    return (first < second) - (first > second);
}

/* Lists the positions that the row must see, and returns their number. */
static int list_visible(const Problem *problem, int row, const float *scores, int *positions) {
    const Case *test = &problem->test;
    int blocks = complete_blocks(problem, row), ties = 0, count = 0;
    float cutoff = -INFINITY;
    if (blocks > test->top_blocks) {
        float *sorted = xmemdup(scores, blocks * sizeof *scores);
        qsort(sorted, blocks, sizeof *sorted, descending);
        cutoff = sorted[test->top_blocks - 1];
        for (int i = 0; i < test->top_blocks; i++) ties += sorted[i] == cutoff;
        free(sorted);
    }
    for (int block = 0; block <= blocks; block++) {
        if (blocks > test->top_blocks && block < blocks &&
            (scores[block] < cutoff || (scores[block] == cutoff && ties-- <= 0)))
            continue;
        int end = MIN((block + 1) << test->block_shift, position_of(problem, row) + 1);
        for (int position = block << test->block_shift; position < end; position++)
            positions[count++] = position;
    }
    return count;
}

static void check_choices(const Problem *problem, int row, const int *positions, int count,
                          const int32_t *choices) {
    int shift = problem->test.block_shift;
    for (int i = 0; complete_blocks(problem, row) > problem->test.top_blocks && i < count; i += 1 << shift)
        assert_int_equal(choices[i >> shift],
                         page_of(problem, positions[i]) * KV_PAGE_TOKENS + positions[i] % KV_PAGE_TOKENS);
}

static void check_head(const Problem *problem, int row, const int *positions, int count, const Bf16 *q,
                       float scale, const Bf16 *found) {
    int latent = problem->test.latent;
    double sums[MAX_LATENT_DIM] = {0}, total = 0;
    for (int i = 0; i < count; i++) {
        size_t at = latent_at(problem, positions[i]);
        double dot = 0;
        for (int c = 0; c < latent; c++) dot += bf16_to_float(q[c]) * cached(problem, at + c);
        double weight = exp(scale * dot);
        for (int c = 0; c < latent; c++) sums[c] += weight * cached(problem, at + c);
        total += weight;
    }
    for (int c = 0; c < latent; c++)
        expect_near("a result", row, bf16_to_float(found[c]), sums[c] / total, 0.015);
}

static void run_attention(Problem *problem, SparseAttention *attention) {
    size_t queries = (size_t)ROWS * attention->heads;
    attention->out = device_alloc(&problem->device, queries * problem->test.latent * sizeof(Bf16));
    attention->partials = device_alloc(&problem->device, queries * attention->splits * sizeof(SparsePartial));
    Launch launch = launch_of(problem, ROWS * CEIL_DIV(attention->heads, SPARSE_QUERIES), attention->splits,
                              SPARSE_WARPS * WARP_THREADS);
    launch.shared_bytes = SPARSE_SHARED_BYTES;
    launch_sparse_attention(&launch, attention);
    launch = launch_of(problem, (int)queries, 1, MAX_LATENT_DIM / 4);
    if (attention->splits > 1) launch_sparse_merge(&launch, attention);
}

static void check_all(void **state) {
    Problem *problem = *state;
    const Case *test = &problem->test;
    CudaDevice *device = &problem->device;
    int width = test->top_blocks + 1, values = ROWS * test->heads * test->latent;
    float *scores = xcalloc((size_t)ROWS * problem->blocks, sizeof *scores);
    int32_t *choices = xcalloc((size_t)ROWS * width, sizeof *choices);
    int *positions = xcalloc(test->positions, sizeof *positions);
    Bf16 *q = random_bf16s(4, values), *out = xcalloc(values, sizeof *out);

    check_pooling(problem);
    ChooseBlocks choose = {.rows = problem->rows,
                           .scores = check_scores(problem, scores),
                           .score_stride = problem->blocks,
                           .choices = device_alloc(device, sizeof *choices * ROWS * width)};
    Launch launch = launch_of(problem, ROWS, 1, test->choose_threads);
    launch_choose_blocks(&launch, &choose);
    SparseAttention attention = {.rows = problem->rows,
                                 .choices = choose.choices,
                                 .heads = test->heads,
                                 .splits = test->splits,
                                 .q = copy_to_gpu(device, q, values * sizeof *q),
                                 .score_scale = 8 / sqrtf((float)test->latent)};
    run_attention(problem, &attention);
    copy_from_gpu(device, choices, choose.choices, sizeof *choices * ROWS * width);
    copy_from_gpu(device, out, attention.out, values * sizeof *out);
    for (int row = 0; row < ROWS; row++) {
        int count = list_visible(problem, row, scores + row * problem->blocks, positions);
        int at = (row * test->heads + row % test->heads) * test->latent;
        check_choices(problem, row, positions, count, choices + row * width);
        check_head(problem, row, positions, count, q + at, attention.score_scale, out + at);
    }
    void *blocks[] = {scores, choices, positions, q, out};
    for (size_t i = 0; i < COUNT_OF(blocks); i++) free(blocks[i]);
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    if (!find_gpu()) return status_without_gpu();
    Case real = {.positions = 140001,
                 .latent = 512,
                 .heads = 16,
                 .index_heads = 32,
                 .index_dim = 128,
                 .block_shift = 2,
                 .top_blocks = 512,
                 .value_bytes = 2,
                 .splits = SPARSE_MAX_SPLITS,
                 .choose_threads = 1024};
    Case budget = real;
    budget.positions = 2070;
    budget.heads = 32;
    budget.value_bytes = budget.splits = 1;
    Case narrow = {.positions = 40000,
                   .latent = 72,
                   .heads = 19,
                   .index_heads = 5,
                   .index_dim = 48,
                   .block_shift = 4,
                   .top_blocks = 3,
                   .value_bytes = 2,
                   .splits = 7,
                   .choose_threads = 32};
    Case ties = narrow;
    ties.ties = true;
    ties.block_shift = ties.value_bytes = 1;
    ties.top_blocks = 5000;
    const struct CMUnitTest tests[] = {
        {"real sizes, in two rounds", check_all, open_problem, close_problem, &real},
        {"across the budget, in FP8", check_all, open_problem, close_problem, &budget},
        {"narrow heads", check_all, open_problem, close_problem, &narrow},
        {"ties", check_all, open_problem, close_problem, &ties},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
