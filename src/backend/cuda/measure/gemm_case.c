#include "backend/cuda/measure/gemm_case.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "backend/cuda/executor.h"
#include "backend/cuda/plan/row_tasks.h"
#include "backend/cuda/upload.h"
#include "base/half.h"
#include "base/pool.h"
#include "checkpoint/dummy.h"

enum {
    GUARD_BYTES = 1 << 16,
    GUARD = 0x5A,
    ROUTINGS = 64,
    SAMPLED_TOKENS = 12,
    SAMPLED_COLS = 48,
    MAX_WEIGHT_COPIES = 256
};

struct GemmCase {
    GemmCaseShape shape;
    CudaDevice *device;
    Allocator allocator;
    Workspaces workspaces;
    TaskList tasks;
    Mlp *mlps; /* without experts, only mlps->down */
    GpuMlp weights[MAX_WEIGHT_COPIES];
    int copies;

    Bf16 *x, *device_x;
    float *logits, *device_logits; /* [max_m + ROUTINGS][experts]; a run starts at its own row */
    ScratchLayout scratch;
    uint8_t *out; /* between guards: BF16 [m][n], or an MoE layer's FP32 [m][k] */

    int expected_m; /* the exact results are kept between checks */
    double expected[SAMPLED_TOKENS][SAMPLED_COLS];
};

static float random_value(uint64_t key) { return (float)(mix64(key) >> 40) * 0x1p-23F - 1; }
static int out_cols(const GemmCaseShape *shape) { return shape->experts ? shape->k : shape->n; }
static size_t out_stride(const GemmCaseShape *shape) { return ROUND_UP(out_cols(shape), 2); }

static size_t out_bytes(const GemmCaseShape *shape, int m) {
    return m * out_stride(shape) * (shape->experts ? sizeof(float) : sizeof(Bf16));
}

/* Sample i in 0 to size - 1; the first and the last are always among them. */
static int sampled(int i, int size) { return i == 0 ? 0 : i == 1 ? size - 1 : (int)(mix64(i) % size); }

static Linear random_linear(const GemmCaseShape *shape, const char *name, int seed, int rows, int cols) {
    DummyOptions options = {.name = name,
                            .rows = rows,
                            .cols = cols,
                            .format = shape->format,
                            .shuffled = shape->shuffled,
                            .seed = seed};
    return (Linear){.matrix = dummy_matrix(&options)};
}

static void make_weights(GemmCase *test, Uploads *uploads) {
    const GemmCaseShape *shape = &test->shape;
    test->mlps = xcalloc(MAX(shape->experts, 1), sizeof(Mlp));
    if (!shape->experts) test->mlps->down = random_linear(shape, "dense", 0, shape->n, shape->k);
    for (int i = 0; i < shape->experts; i++)
        test->mlps[i] = (Mlp){random_linear(shape, "gate", i, shape->n, shape->k),
                              random_linear(shape, "up", i, shape->n, shape->k),
                              random_linear(shape, "down", i, shape->k, shape->n), .limit = 0};
    do {
        GpuMlp *copy = &test->weights[test->copies++];
        if (shape->experts)
            *copy = place_mlp(uploads, test->mlps, shape->experts);
        else
            copy->down = place_linear(uploads, test->mlps->down);
    } while (test->copies < MAX_WEIGHT_COPIES && test->allocator.used < shape->rotate_bytes);
}

static void make_inputs(GemmCase *test, Uploads *uploads) {
    const GemmCaseShape *shape = &test->shape;
    size_t values = (size_t)shape->max_m * shape->k;
    test->x = xmalloc(values * sizeof(Bf16));
    for (size_t i = 0; i < values; i++) {
        float size =
            shape->fp8_inputs ? 2 + random_value(i / shape->k) : 2; /* so that tokens' scales differ */
        test->x[i] = bf16_from_float(size * random_value(i));
    }
    test->device_x = place_vector(uploads, test->x, values * sizeof(Bf16));
    if (!shape->experts) return;
    size_t logits = (size_t)(shape->max_m + ROUTINGS) * shape->experts;
    test->logits = xmalloc(logits * sizeof(float));
    for (size_t i = 0; i < logits; i++) test->logits[i] = random_value(~i);
    test->device_logits = place_vector(uploads, test->logits, logits * sizeof(float));
}

/* Any tiling may be forced, so each buffer gets memory of its own, for the most that a run could need. */
static void make_scratch(GemmCase *test) {
    const GemmCaseShape *shape = &test->shape;
    size_t pairs = (size_t)shape->max_m * MAX(shape->top_k, 1);
    size_t width = MAX(shape->n, shape->k);
    ScratchLayout *scratch = &test->scratch;
    if (shape->shuffled) scratch_view(scratch, BUFFER_PERMUTED, pairs * width);
    for (BufferId id = BUFFER_TOP_K_IDS; shape->experts && id <= BUFFER_EXPERT_OUT; id++)
        scratch_view(scratch, id,
                     (pairs + 1) * (buffer_type(id) == ELEMENT_BF16 ? width : sizeof(ExpertRun)));
    if (shape->fp8_inputs) scratch_view(scratch, BUFFER_FP8_INPUT, pairs * fp8_row_bytes((int)width));
    if (shape->fp8_inputs) scratch_view(scratch, BUFFER_EXPERT_IN_FP8, pairs * fp8_row_bytes(shape->k));
    for (BufferId id = FIRST_SCRATCH_BUFFER; id < BUFFER_COUNT; id++)
        if (scratch->bytes[id]) scratch->addresses[id] = device_alloc(test->device, scratch->bytes[id]);
    scratch->placed = true;
}

GemmCase *gemm_case_open(CudaDevice *device, const GemmCaseShape *shape, Error *error) {
    GemmCase *test = xcalloc(1, sizeof *test);
    test->shape = *shape;
    test->device = device;
    test->allocator = device_allocator(device);
    Uploads uploads = {.allocator = &test->allocator};
    make_weights(test, &uploads);
    make_inputs(test, &uploads);
    make_scratch(test);
    test->out = device_alloc(device, out_bytes(shape, shape->max_m) + 2 * (size_t)GUARD_BYTES);
    test->workspaces.split_k[MAIN_STREAM] = device_alloc(device, SPLIT_K_FLOATS * sizeof(float));
    device_prepare_workspaces(device, &test->workspaces);
    bool ok = !device->exhausted || error_set(error, "the GPU has too little free memory");
    Transfer *transfer = ok ? upload_start(device, &uploads, NULL, error) : NULL;
    ok = transfer && upload_finish(transfer, error);
    uploads_free(&uploads);
    if (ok) return test;
    gemm_case_close(test);
    return NULL;
}

void gemm_case_close(GemmCase *test) {
    for (int i = 0; i < MAX(test->shape.experts, 1); i++) {
        free((void *)test->mlps[i].gate.matrix);
        free((void *)test->mlps[i].up.matrix);
        free((void *)test->mlps[i].down.matrix);
    }
    free(test->tasks.tasks);
    free(test->mlps);
    free(test->x);
    free(test->logits);
    free(test);
}

int gemm_case_copies(const GemmCase *test) { return test->copies; }

const char *gemm_case_kernel(const GemmCase *test) {
    const char *label = NULL;
    for (size_t i = 0; !label && i < test->tasks.count; i++) label = task_kernel_label(&test->tasks.tasks[i]);
    return label;
}

static void add_moe(Planner *planner, const GemmCase *test, GemmInput input, int index) {
    const GemmCaseShape *shape = &test->shape;
    size_t first_logit = (size_t)(index % ROUTINGS * 17 % ROUTINGS) * shape->experts;
    View out = {
        .id = BUFFER_RESIDUAL, .data = test->out + GUARD_BYTES, .elements = (size_t)input.rows * shape->k};
    ExpertsOp op = {.experts = &test->weights[index % test->copies],
                    .route = {.logit_stride = shape->experts,
                              .scale = 1,
                              .expert_count = shape->experts,
                              .top_k = shape->top_k},
                    .logits = {.id = BUFFER_ROUTER_LOGITS,
                               .data = test->device_logits + first_logit,
                               .elements = (size_t)input.rows * shape->experts},
                    .input = input};
    if (!planner->tiling && runs_experts_directly(planner->gpu, &op, input.rows)) {
        plan_direct_experts(planner, &op, (SharedDown){0}, out);
        return;
    }
    NormOp sum = {.x = out, .rows = input.rows, .width = shape->k};
    ExpertRows rows = plan_routing(planner, &op, &sum.pending);
    plan_sorted_experts(planner, &op, &rows, &sum.pending);
    plan_norm(planner, sum);
}

/* As in a model, each run counts as writing the next one's input, which therefore cannot be read early. */
static void plan_runs(GemmCase *test, int m, const Tiling *tiling, int runs) {
    const GemmCaseShape *shape = &test->shape;
    TaskList *list = &test->tasks;
    Planner planner = planner_start(&test->device->gpu, &test->scratch, list);
    planner.tiling = tiling;
    planner.fp8_codes = shape->fp8_inputs ? FP8_INPUT_CODES : 0;
    GemmInput input = {.x = {.id = BUFFER_NORMED, .data = test->device_x, .elements = (size_t)m * shape->k},
                       .rows = m};
    View out = {.id = BUFFER_QKV, .data = test->out + GUARD_BYTES, .elements = m * out_stride(shape)};
    for (int i = 0; i < runs; i++) {
        if (shape->experts)
            add_moe(&planner, test, input, i);
        else
            plan_gemm(&planner, (GemmOp){.matrix = &test->weights[i % test->copies].down,
                                         .input = input,
                                         .y = out,
                                         .y_stride = (int)out_stride(shape)});
        list->tasks[list->count - 1].writes |= BUFFER_BIT(BUFFER_NORMED) | BUFFER_BIT(BUFFER_ROUTER_LOGITS);
    }
    schedule_tasks(list, planner.gpu, &test->workspaces);
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

double gemm_case_seconds(GemmCase *test, int m, const Tiling *tiling, Replays replays) {
    CHECK(replays.count <= MAX_REPLAYS);
    cudaStream_t stream = test->device->streams[MAIN_STREAM];
    cudaGraphExec_t ready = NULL;
    plan_runs(test, m, tiling, replays.runs);
    if (!executor_capture(&(Executor){.device = test->device}, &test->tasks, 0, test->tasks.count, &ready,
                          &(Error){0}))
        return NAN;

    cudaEvent_t events[MAX_REPLAYS + 1] = {0};
    float milliseconds[MAX_REPLAYS] = {0};
    if (replays.rested) usleep(60000);
    for (int i = 0; i <= replays.count; i++) {
        cudaEventCreate(&events[i]);
        cudaGraphLaunch(ready, stream);
        cudaEventRecord(events[i], stream);
    }
    cudaStreamSynchronize(stream);
    for (int i = 0; i < replays.count; i++) cudaEventElapsedTime(&milliseconds[i], events[i], events[i + 1]);
    for (int i = 0; i <= replays.count; i++) cudaEventDestroy(events[i]);
    cudaGraphExecDestroy(ready);
    qsort(milliseconds, replays.count, sizeof *milliseconds, compare_floats);
    int middle = replays.count / 2;
    return milliseconds[middle] / 1e3 / replays.runs;
}

static bool ran_with_fp8_inputs(const GemmCase *test) {
    for (size_t i = 0; i < test->tasks.count; i++)
        if (test->tasks.tasks[i].kind == TASK_ROUND_ROWS) return true;
    return false;
}

/* With the weights as the latest run saw them. */
static double exact_row(const GemmCase *test, const Matrix *matrix, int row, const float *x) {
    float *weights = xmalloc(matrix->cols * sizeof *weights);
    double sum = 0;
    bool rounds = ran_with_fp8_inputs(test) && fp8_inputs_round_weights(matrix->format.code);
    matrix_dequantize_by(matrix, rounds ? round_weight_to_fp8 : NULL, row, 1, weights);
    for (int i = 0; i < matrix->cols; i++) sum += (double)weights[i] * x[i];
    free(weights);
    return sum;
}

/* Rounds a GEMM's input as the latest run did. */
static void round_input(const GemmCase *test, float *x, int count) {
    if (!ran_with_fp8_inputs(test)) return;
    for (int i = 0; i < count; i++) x[i] = bf16_to_float(bf16_from_float(x[i]));
    round_to_fp8_input(x, count, x);
}

static void add_experts(const GemmCase *test, int token, const float *x, double *expected) {
    const GemmCaseShape *shape = &test->shape;
    const float *logits = test->logits + (size_t)token * shape->experts;
    float *inner = xmalloc(shape->n * sizeof *inner);
    for (int expert = 0; expert < shape->experts; expert++) {
        int better = 0;
        for (int other = 0; other < shape->experts; other++) better += logits[other] > logits[expert];
        if (better >= shape->top_k) continue;
        const Mlp *mlp = &test->mlps[expert];
        for (int i = 0; i < shape->n; i++) {
            double gate = exact_row(test, mlp->gate.matrix, i, x);
            inner[i] = (float)(gate / (1 + exp(-gate)) * exact_row(test, mlp->up.matrix, i, x));
        }
        round_input(test, inner, shape->n);
        for (int i = 0; i < SAMPLED_COLS; i++)
            expected[i] +=
                exact_row(test, mlp->down.matrix, sampled(i, shape->k), inner) / (1 + expf(-logits[expert]));
    }
    free(inner);
}

static void expect_token(void *context, int sample, int worker) {
    (void)worker;
    GemmCase *test = context;
    const GemmCaseShape *shape = &test->shape;
    int token = sampled(sample, test->expected_m);
    float *x = xmalloc(shape->k * sizeof *x);
    for (int i = 0; i < shape->k; i++) x[i] = bf16_to_float(test->x[(size_t)token * shape->k + i]);
    round_input(test, x, shape->k);
    for (int i = 0; i < SAMPLED_COLS; i++)
        test->expected[sample][i] =
            shape->experts ? 0 : exact_row(test, test->mlps->down.matrix, sampled(i, shape->n), x);
    if (shape->experts) add_experts(test, token, x, test->expected[sample]);
    free(x);
}

static bool guards_hold(const GemmCase *test, int m) {
    uint8_t guards[2][GUARD_BYTES];
    cudaMemcpy(guards[0], test->out, GUARD_BYTES, cudaMemcpyDeviceToHost);
    cudaMemcpy(guards[1], test->out + GUARD_BYTES + out_bytes(&test->shape, m), GUARD_BYTES,
               cudaMemcpyDeviceToHost);
    for (int i = 0; i < 2 * GUARD_BYTES; i++)
        if (guards[i / GUARD_BYTES][i % GUARD_BYTES] != GUARD) return false;
    return true;
}

double gemm_case_error(GemmCase *test, int m, const Tiling *tiling) {
    const GemmCaseShape *shape = &test->shape;
    cudaStream_t stream = test->device->streams[MAIN_STREAM];
    cudaMemsetAsync(test->out, GUARD, out_bytes(shape, m) + 2 * (size_t)GUARD_BYTES, stream);
    if (shape->experts) cudaMemsetAsync(test->out + GUARD_BYTES, 0, out_bytes(shape, m), stream);
    plan_runs(test, m, tiling, 1);
    executor_run(&(Executor){.device = test->device}, &test->tasks, 0, test->tasks.count);
    if (test->expected_m != m) {
        test->expected_m = m;
        Pool *pool = pool_open(0);
        pool_run(pool, SAMPLED_TOKENS, expect_token, test);
        pool_close(pool);
    }
    Error unused;
    if (!device_finish(test->device, &unused) || !guards_hold(test, m)) return INFINITY;

    double wrong = 0, size = 0;
    void *row = xmalloc(out_bytes(shape, 1));
    for (int sample = 0; sample < SAMPLED_TOKENS; sample++) {
        cudaMemcpy(row, test->out + GUARD_BYTES + out_bytes(shape, sampled(sample, m)), out_bytes(shape, 1),
                   cudaMemcpyDeviceToHost);
        for (int i = 0; i < SAMPLED_COLS; i++) {
            int col = sampled(i, out_cols(shape));
            double got = shape->experts ? ((float *)row)[col] : bf16_to_float(((Bf16 *)row)[col]);
            wrong += pow(got - test->expected[sample][i], 2);
            size += pow(test->expected[sample][i], 2);
        }
    }
    free(row);
    return isnan(wrong) ? INFINITY : sqrt(wrong / size);
}
