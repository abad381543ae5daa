/* The gated delta rule's kernels against its recurrence in doubles. Needs a GPU. */
#include <math.h>
#include <string.h>

#include "backend/cuda/kernels/delta/delta_rule.h"
#include "base/half.h"
#include "cuda/gpu.h"
#include "cuda/random_values.h"

enum { ROWS = 150, SLOTS = 2, LAYERS = 2, LAYER = 1, SNAPSHOT_AT = 64, PAGE_BYTES = 48 * 1024 };

/* Shares of an output's size. Token by token, only the output is rounded to BF16. */
static const double STEP_TOLERANCE = 0.004;
static const double CHUNKS_TOLERANCE = 0.02;

typedef struct {
    DeltaShape shape;
    bool repeats; /* one token, so all keys are parallel */
} Case;

typedef struct {
    Case test;
    int channels, stride, logit_stride, out_width;
    Bf16 *qkv;
    float *logits, *conv, *rates, *biases, *norm;
    double *expected;

    CudaDevice device;
    DeltaRule rule; /* without runs */
    const int32_t *pages;
} Problem;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu(double x) { return x * sigmoid(x); }

static void convolve(const Problem *problem, int row, int first, int count, double *out) {
    for (int i = 0; i < count; i++) {
        double sum = 0;
        for (int tap = 0, from = row - (DELTA_TAPS - 1); tap < DELTA_TAPS; tap++, from++)
            if (from >= 0)
                sum += problem->conv[tap * problem->channels + first + i] *
                       (double)bf16_to_float(problem->qkv[from * problem->stride + first + i]);
        out[i] = silu(sum);
    }
}

static double sum_of_squares(const double *x, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += x[i] * x[i];
    return sum;
}

static double decay_of(const Problem *problem, int head, int row, int channel) {
    DeltaShape shape = problem->test.shape;
    int at = shape.channel_decays ? head * shape.key_dim + channel : head;
    double x = (double)problem->logits[row * problem->logit_stride + at] + problem->biases[at];
    double rate = problem->rates[head];
    return exp(shape.channel_decays ? shape.decay_bound * sigmoid(rate * x) : -rate * log1p(exp(x)));
}

static void step_in_doubles(Problem *problem, int head, int row, double state[DELTA_DIM][DELTA_DIM]) {
    DeltaShape shape = problem->test.shape;
    int keys = shape.key_heads * shape.key_dim;
    int key_at = head / (shape.value_heads / shape.key_heads) * shape.key_dim;
    double q[DELTA_DIM], k[DELTA_DIM], v[DELTA_DIM];
    convolve(problem, row, key_at, shape.key_dim, q);
    convolve(problem, row, keys + key_at, shape.key_dim, k);
    convolve(problem, row, 2 * keys + head * shape.value_dim, shape.value_dim, v);
    double q_factor = 1 / sqrt((sum_of_squares(q, shape.key_dim) + 1e-6) * shape.key_dim);
    double k_factor = 1 / sqrt(sum_of_squares(k, shape.key_dim) + 1e-6);
    double beta = sigmoid(problem->logits[row * problem->logit_stride + delta_shape_decays(shape) + head]);
    double decays[DELTA_DIM];
    for (int i = 0; i < shape.key_dim; i++) decays[i] = decay_of(problem, head, row, i);

    double *out = problem->expected + row * problem->out_width + head * shape.value_dim;
    for (int j = 0; j < shape.value_dim; j++) {
        double delta = v[j];
        for (int i = 0; i < shape.key_dim; i++) delta -= decays[i] * state[i][j] * k[i] * k_factor;
        for (int i = 0; i < shape.key_dim; i++) {
            state[i][j] = decays[i] * state[i][j] + k[i] * k_factor * beta * delta;
            out[j] += state[i][j] * q[i] * q_factor;
        }
    }
    double factor = 1 / sqrt(sum_of_squares(out, shape.value_dim) / shape.value_dim + 1e-6);
    const Bf16 *gates = problem->qkv + row * problem->stride + problem->channels + head * shape.value_dim;
    for (int j = 0; j < shape.value_dim; j++)
        out[j] *= factor * problem->norm[j] * (shape.sigmoid_gate ? sigmoid : silu)(bf16_to_float(gates[j]));
}

/* Heads range from a long memory to none, and so do channels, some of which stay at the bound. */
static void make_inputs(Problem *problem) {
    DeltaShape shape = problem->test.shape;
    problem->channels = delta_shape_channels(shape);
    problem->out_width = shape.value_heads * shape.value_dim;
    problem->stride = problem->channels + problem->out_width;
    problem->logit_stride = delta_shape_logit_stride(shape);
    problem->qkv = xcalloc((size_t)ROWS * problem->stride, sizeof(Bf16));
    for (int i = 0; i < ROWS * problem->stride; i++)
        problem->qkv[i] = bf16_from_float(2 * uniform(problem->test.repeats ? i % problem->stride : i));
    problem->logits = random_floats(1, ROWS * problem->logit_stride, 0, 3);
    problem->conv = random_floats(2, DELTA_TAPS * problem->channels, 0, 1);
    problem->biases = random_floats(3, delta_shape_decays(shape), 0, shape.channel_decays ? 12 : 1);
    problem->norm = random_floats(4, shape.value_dim, 1, 0.5F);
    problem->rates = xcalloc(shape.value_heads, sizeof(float));
    problem->expected = xcalloc((size_t)ROWS * problem->out_width, sizeof(double));
    for (int head = 0; head < shape.value_heads; head++) {
        problem->rates[head] =
            shape.channel_decays ? powf(3, (float)head - 1) : 0.001F * powf(10, (float)head);
        double(*state)[DELTA_DIM] = xcalloc(DELTA_DIM, sizeof *state);
        for (int row = 0; row < ROWS; row++) step_in_doubles(problem, head, row, state);
        free(state);
    }
}

/* What no kernel may read is NaN. */
static void *alloc_nans(CudaDevice *device, size_t bytes) {
    void *block = device_alloc(device, bytes);
    cudaMemsetAsync(block, 0xFF, bytes, device->streams[MAIN_STREAM]);
    return block;
}

static void upload(Problem *problem) {
    CudaDevice *device = &problem->device;
    DeltaShape shape = problem->test.shape;
    size_t head_bytes = shape.value_heads * sizeof(float);
    size_t logit_bytes = sizeof(float) * ROWS * problem->logit_stride;
    DeltaWeights layer = {
        .conv = copy_to_gpu(device, problem->conv, sizeof(float) * DELTA_TAPS * problem->channels),
        .decay_rate = copy_to_gpu(device, problem->rates, head_bytes),
        .decay_bias = copy_to_gpu(device, problem->biases, delta_shape_decays(shape) * sizeof(float))};
    BatchRow rows[ROWS];
    for (int row = 0; row < ROWS; row++) rows[row] = (BatchRow){.position = row};
    uint32_t slot_bytes = sizeof(DeltaHeadState) * LAYERS * shape.value_heads;
    int page_count = (int)CEIL_DIV(slot_bytes, PAGE_BYTES);
    int32_t *pages = xcalloc(page_count, sizeof *pages);
    for (int i = 0; i < page_count; i++) pages[i] = page_count - 1 - i;
    problem->pages = copy_to_gpu(device, pages, page_count * sizeof *pages);
    free(pages);
    problem->rule = (DeltaRule){
        .shape = shape,
        .states = {.slots = alloc_nans(device, (size_t)SLOTS * slot_bytes),
                   .pages = alloc_nans(device, (size_t)page_count * PAGE_BYTES),
                   .slot_bytes = slot_bytes,
                   .page_bytes = PAGE_BYTES},
        .kept = {.qkv = alloc_nans(device, sizeof(Bf16) * LAYERS * ROWS * problem->channels),
                 .logits = alloc_nans(device, LAYERS * logit_bytes),
                 .rows = ROWS},
        .weights = copy_to_gpu(device, (DeltaWeights[LAYERS]){[LAYER] = layer}, LAYERS * sizeof layer),
        .first_layer = LAYER,
        .rows = copy_to_gpu(device, rows, sizeof rows),
        .qkv = copy_to_gpu(device, problem->qkv, sizeof(Bf16) * ROWS * problem->stride),
        .qkv_stride = problem->stride,
        .gate_at = problem->channels,
        .out_norm = {NORM_RMS, copy_to_gpu(device, problem->norm, shape.value_dim * sizeof(float)), 1e-6F},
        .activated = alloc_nans(device, sizeof(Bf16) * ROWS * delta_shape_activated(shape)),
        .chunk_rows = alloc_nans(device, sizeof(DeltaChunkRow) * ROWS * shape.value_heads),
        .out = alloc_nans(device, sizeof(Bf16) * ROWS * problem->out_width)};
}

static int open_problem(void **state) {
    Problem *problem = xcalloc(1, sizeof *problem);
    Error error;
    problem->test = *(const Case *)*state;
    *state = problem;
    make_inputs(problem);
    assert_true(cuda_device_open(&problem->device, &(CudaOptions){0}, &error));
    upload(problem);
    return 0;
}

static int close_problem(void **state) {
    Problem *problem = *state;
    cuda_device_close(&problem->device);
    void *blocks[] = {problem->qkv,    problem->logits, problem->conv,     problem->rates,
                      problem->biases, problem->norm,   problem->expected, problem};
    for (size_t i = 0; i < COUNT_OF(blocks); i++) free(blocks[i]);
    return 0;
}

static Launch launch_of(const Problem *problem, int blocks, int shared_bytes) {
    return (Launch){.grid = {blocks, 1, 1},
                    .threads = DELTA_WARPS * WARP_THREADS,
                    .shared_bytes = shared_bytes,
                    .stream = problem->device.streams[MAIN_STREAM]};
}

static void run_chunks(Problem *problem, DeltaRule rule, DeltaRun run) {
    DeltaChunk chunks[ROWS];
    int count = 0;
    for (int first = 0, end; first < run.rows; first = end) {
        end = delta_tile_end(first, DELTA_CHUNK, run.rows, SNAPSHOT_AT - run.row);
        chunks[count++] = (DeltaChunk){.first = first, .rows = end - first};
    }
    rule.chunks = copy_to_gpu(&problem->device, chunks, count * sizeof *chunks);
    Launch launch = launch_of(problem, rule.shape.value_heads, DELTA_PREPARE_SHARED_BYTES);
    launch.grid.y = count;
    launch_delta_prepare_chunks(&launch, &rule);
    launch = launch_of(problem, rule.shape.value_heads, DELTA_SCAN_SHARED_BYTES);
    launch_delta_scan_chunks(&launch, &rule);
}

/* Every run names the snapshot, as the engine's do until one gets there. A deferring one accepts so many
 * rows. */
static void run_rows(Problem *problem, DeltaRun run, bool chunks, int accepted) {
    DeltaRule rule = problem->rule;
    rule.logits =
        copy_to_gpu(&problem->device, problem->logits, sizeof(float) * ROWS * problem->logit_stride);
    run.snapshot_position = SNAPSHOT_AT;
    run.snapshot_pages = problem->pages;
    rule.runs = copy_to_gpu(&problem->device, &run, sizeof run);
    Launch launch = launch_of(problem, rule.shape.value_heads, DELTA_STEP_SHARED_BYTES);
    if (chunks)
        run_chunks(problem, rule, run);
    else
        launch_delta_step(&launch, &rule);
    if (!run.defers) return;
    rule.qkv = rule.out = NULL;
    rule.logits = NULL;
    rule.last_rows = copy_to_gpu(&problem->device, &(int32_t){run.row + accepted - 1}, sizeof(int32_t));
    launch_delta_replay(&launch, &rule);
}

/* Checks the outputs from row `first` on, and makes them all NaN again. The caller frees the result. */
static Bf16 *take_outputs(Problem *problem, int first, double tolerance) {
    size_t bytes = sizeof(Bf16) * ROWS * problem->out_width;
    int dim = problem->test.shape.value_dim;
    Bf16 *out = xmalloc(bytes);
    copy_from_gpu(&problem->device, out, problem->rule.out, bytes);
    cudaMemsetAsync(problem->rule.out, 0xFF, bytes, problem->device.streams[MAIN_STREAM]);
    for (int at = first * problem->out_width; at < ROWS * problem->out_width; at += dim) {
        double wrong = 0;
        for (int i = at; i < at + dim; i++) wrong += pow(bf16_to_float(out[i]) - problem->expected[i], 2);
        double error = sqrt(wrong / fmax(sum_of_squares(problem->expected + at, dim), 0.1 * dim));
        if (!(error < tolerance))
            fail_msg("row %d, head %d: error %g", at / problem->out_width, at % problem->out_width / dim,
                     error);
    }
    return out;
}

/* The other slot goes on from the snapshot. */
static Bf16 *resume(Problem *problem, bool chunks, double tolerance) {
    RestoreStates restore = {.states = problem->rule.states,
                             .copies =
                                 copy_to_gpu(&problem->device, &(StateCopy){.slot = 1}, sizeof(StateCopy)),
                             .words = problem->pages};
    Launch launch = launch_of(problem, 3, 0);
    launch_restore_states(&launch, &restore);
    run_rows(problem, (DeltaRun){.slot = 1, .row = SNAPSHOT_AT, .rows = ROWS - SNAPSHOT_AT}, chunks, 0);
    return take_outputs(problem, SNAPSHOT_AT, tolerance);
}

/* Runs of many lengths. With drafts, each also has up to four rows that are rejected. */
static Bf16 *run_in_pieces(Problem *problem, bool chunks, bool drafts, double tolerance) {
    static const int LENGTHS[] = {1, 1, 2, 9, 3, 1, 40, 11, 8, 33};
    for (int row = 0, i = 0; row < ROWS; i++) {
        int rows = MIN(LENGTHS[i % COUNT_OF(LENGTHS)], ROWS - row);
        int rejected = drafts ? MIN(i % 5, ROWS - row - rows) : 0;
        run_rows(problem, (DeltaRun){.row = row, .rows = rows + rejected, .defers = drafts}, chunks, rows);
        row += rows;
    }
    return take_outputs(problem, 0, tolerance);
}

static void check_token_by_token(void **state) {
    Problem *problem = *state;
    size_t row_bytes = problem->out_width * sizeof(Bf16);
    size_t resumed_at = (size_t)SNAPSHOT_AT * problem->out_width;
    run_rows(problem, (DeltaRun){.rows = ROWS}, false, 0);
    Bf16 *whole = take_outputs(problem, 0, STEP_TOLERANCE);
    for (int drafts = 0; drafts < 2; drafts++) {
        cudaMemsetAsync(problem->rule.states.pages, 0xFF, problem->rule.states.slot_bytes,
                        problem->device.streams[MAIN_STREAM]);
        Bf16 *pieces = run_in_pieces(problem, false, drafts, STEP_TOLERANCE);
        Bf16 *resumed = resume(problem, false, STEP_TOLERANCE);
        assert_true(memcmp(pieces, whole, ROWS * row_bytes) == 0);
        assert_true(memcmp(resumed + resumed_at, whole + resumed_at, (ROWS - SNAPSHOT_AT) * row_bytes) == 0);
        free(pieces);
        free(resumed);
    }
    free(whole);
}

static void check_chunks(void **state) {
    Problem *problem = *state;
    run_rows(problem, (DeltaRun){.rows = ROWS}, true, 0);
    free(take_outputs(problem, 0, CHUNKS_TOLERANCE));
    free(resume(problem, false, CHUNKS_TOLERANCE));
    free(run_in_pieces(problem, true, false, CHUNKS_TOLERANCE));
    free(resume(problem, true, CHUNKS_TOLERANCE));
}

static void check_padding(void **state) {
    Problem *problem = *state;
    run_rows(problem, (DeltaRun){.slot = -1, .rows = ROWS, .defers = true}, false, 1);
    memset(problem->expected, 0, sizeof(double) * ROWS * problem->out_width);
    free(take_outputs(problem, 0, 1e-30));
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    if (!find_gpu()) return status_without_gpu();
    Case usual = {.shape = {.key_heads = 2, .value_heads = 6, .key_dim = 128, .value_dim = 128}};
    Case narrow = {.shape = {.key_heads = 3, .value_heads = 3, .key_dim = 24, .value_dim = 80}};
    Case parallel = {.shape = usual.shape, .repeats = true};
    Case channels = {.shape = {.key_heads = 3,
                               .value_heads = 3,
                               .key_dim = 128,
                               .value_dim = 128,
                               .channel_decays = true,
                               .sigmoid_gate = true,
                               .decay_bound = DELTA_LEAST_BOUND}};
    Case few_channels = channels;
    few_channels.shape.key_dim = few_channels.shape.value_dim = 48;
    const struct CMUnitTest tests[] = {
        {"steps, usual heads", check_token_by_token, open_problem, close_problem, &usual},
        {"steps, narrow heads", check_token_by_token, open_problem, close_problem, &narrow},
        {"steps, parallel keys", check_token_by_token, open_problem, close_problem, &parallel},
        {"chunks, usual heads", check_chunks, open_problem, close_problem, &usual},
        {"chunks, narrow heads", check_chunks, open_problem, close_problem, &narrow},
        {"chunks, parallel keys", check_chunks, open_problem, close_problem, &parallel},
        {"steps, channel decays", check_token_by_token, open_problem, close_problem, &channels},
        {"steps, few channel decays", check_token_by_token, open_problem, close_problem, &few_channels},
        {"chunks, channel decays", check_chunks, open_problem, close_problem, &channels},
        {"chunks, few channel decays", check_chunks, open_problem, close_problem, &few_channels},
        {"padding", check_padding, open_problem, close_problem, &narrow},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
