#include "backend/cuda/probes/trial.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "backend/cuda/kernels/norm.h"
#include "backend/cuda/tiling.h"
#include "base/half.h"
#include "base/pool.h"
#include "checkpoint/dummy.h"

enum {
    GUARD_BYTES = 1 << 16,
    GUARD = 0x5A,
    ROUTINGS = 64,
    SAMPLED_TOKENS = 12,
    SAMPLED_COLS = 48,
    MAX_COPIES = 256
};

struct Trial {
    TrialShape shape;
    CudaDevice *device;
    Multiplier multiplier;
    Mlp *mlps; /* without experts, only mlps->down */
    MlpWeights weights[MAX_COPIES];
    int copies;

    Bf16 *x, *device_x;
    float *logits, *device_logits; /* [max_m + ROUTINGS][experts]; a run starts at its own row */
    Route route;
    Bf16 *inner, *expert_out;
    uint8_t *out; /* between guards: BF16 [m][n], or an MoE layer's FP32 [m][k] */

    int expected_m; /* the exact results are kept between checks */
    double expected[SAMPLED_TOKENS][SAMPLED_COLS];
};

static float random_value(uint64_t key) { return (float)(mix64(key) >> 40) * 0x1p-23F - 1; }
static int out_cols(const TrialShape *shape) { return shape->experts ? shape->k : shape->n; }
static size_t out_stride(const TrialShape *shape) { return ROUND_UP(out_cols(shape), 2); }

static size_t out_bytes(const TrialShape *shape, int m) {
    return m * out_stride(shape) * (shape->experts ? sizeof(float) : sizeof(Bf16));
}

/* Sample i in 0 to size - 1; the first and the last are always among them. */
static int sampled(int i, int size) { return i == 0 ? 0 : i == 1 ? size - 1 : (int)(mix64(i) % size); }

static Linear random_linear(const TrialShape *shape, const char *name, int seed, int rows, int cols) {
    DummyOptions options = {name, rows, cols, shape->format, shape->shuffled, seed, 0};
    return (Linear){.matrix = dummy_matrix(&options)};
}

static void make_weights(Trial *trial, Uploader *uploader) {
    const TrialShape *shape = &trial->shape;
    trial->mlps = xcalloc(MAX(shape->experts, 1), sizeof(Mlp));
    if (!shape->experts) trial->mlps->down = random_linear(shape, "dense", 0, shape->n, shape->k);
    for (int i = 0; i < shape->experts; i++)
        trial->mlps[i] = (Mlp){random_linear(shape, "gate", i, shape->n, shape->k),
                               random_linear(shape, "up", i, shape->n, shape->k),
                               random_linear(shape, "down", i, shape->k, shape->n)};
    size_t before = trial->device->used_bytes;
    do
        trial->weights[trial->copies++] = shape->experts
                                              ? mlp_weights_of(uploader, trial->mlps, shape->experts)
                                              : (MlpWeights){.down = weights_of(uploader, trial->mlps->down)};
    while (trial->copies < MAX_COPIES && trial->device->used_bytes - before < shape->rotate_bytes);
}

static void make_routing(Trial *trial) {
    const TrialShape *shape = &trial->shape;
    CudaDevice *device = trial->device;
    size_t count = (size_t)(shape->max_m + ROUTINGS) * shape->experts,
           pairs = (size_t)shape->max_m * shape->top_k;
    trial->logits = xmalloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) trial->logits[i] = random_value(~i);
    trial->device_logits = device_copy(device, trial->logits, count * sizeof(float));
    trial->route = (Route){
        .logit_stride = shape->experts, .scale = 1, .expert_count = shape->experts, .top_k = shape->top_k};
    route_take_memory(&trial->route, device, pairs);
    trial->inner = device_alloc(device, pairs * shape->n * sizeof(Bf16));
    trial->expert_out = device_alloc(device, pairs * shape->k * sizeof(Bf16));
}

Trial *trial_open(CudaDevice *device, const TrialShape *shape, Error *error) {
    Trial *trial = xcalloc(1, sizeof *trial);
    trial->shape = *shape, trial->device = device;
    Uploader uploader = {.device = device};
    make_weights(trial, &uploader);
    if (shape->experts) make_routing(trial);

    size_t count = (size_t)shape->max_m * shape->k;
    size_t reordered =
        shape->shuffled ? (size_t)shape->max_m * MAX(shape->top_k, 1) * MAX(shape->n, shape->k) : 0;
    trial->x = xmalloc(count * sizeof(Bf16));
    for (size_t i = 0; i < count; i++) trial->x[i] = bf16_from_float(2 * random_value(i));
    trial->device_x = device_copy(device, trial->x, count * sizeof(Bf16));
    trial->out = device_alloc(device, out_bytes(shape, shape->max_m) + 2 * (size_t)GUARD_BYTES);
    trial->multiplier = (Multiplier){&device->gpu, split_space_of(device),
                                     device_alloc(device, reordered * sizeof(Bf16)), NULL};
    if (device->exhausted ? error_set(error, "the GPU has too little free memory")
                          : upload_all(&uploader, NULL, error))
        return trial;
    upload_forget(&uploader);
    trial_close(trial);
    return NULL;
}

void trial_close(Trial *trial) {
    for (int i = 0; i < MAX(trial->shape.experts, 1); i++) {
        free((void *)trial->mlps[i].gate.matrix);
        free((void *)trial->mlps[i].up.matrix);
        free((void *)trial->mlps[i].down.matrix);
    }
    free(trial->mlps), free(trial->x), free(trial->logits), free(trial);
}

int trial_copies(const Trial *trial) { return trial->copies; }

static void trial_run(Trial *trial, int m, int index, const Tiling *tiling) {
    const TrialShape *shape = &trial->shape;
    const MlpWeights *weights = &trial->weights[index % trial->copies];
    const Gpu *gpu = &trial->device->gpu;
    void *out = trial->out + GUARD_BYTES;
    trial->multiplier.tiling = tiling;
    if (!shape->experts) {
        multiply(&trial->multiplier, &weights->down,
                 (Matmul){.m = m, .x = trial->device_x, .y = out, .y_stride = (int)out_stride(shape)});
        return;
    }
    Route route = trial->route;
    route.tokens = m,
    route.logits = trial->device_logits + (size_t)(index % ROUTINGS * 17 % ROUTINGS) * shape->experts;
    DirectExperts direct = {.route = route, .x = trial->device_x, .between = trial->inner, .residual = out};
    if (!tiling && runs_experts_directly(gpu, m) && direct_experts_of(weights, &direct)) {
        launch_direct_experts(gpu, &direct);
        return;
    }
    route.run_rows =
        tiling ? tiling->tokens : choose_run_rows(gpu, m * shape->top_k, shape->experts, weights->down.codes);
    launch_route(gpu, &route);
    multiply_experts(&trial->multiplier, weights, &route, trial->device_x, trial->inner, trial->expert_out);
    launch_norm(gpu, &(NormRows){.x = out,
                                 .count = m,
                                 .hidden = shape->k,
                                 .owed = {trial->expert_out, route.places, route.weights, shape->top_k}});
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

double trial_seconds(Trial *trial, int m, const Tiling *tiling, Replays replays) {
    CHECK(replays.count <= MAX_REPLAYS);
    cudaStream_t stream = trial->device->gpu.stream;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t ready = NULL;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed);
    for (int i = 0; i < replays.runs; i++) trial_run(trial, m, i, tiling);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&ready, graph, 0);

    cudaEvent_t marks[MAX_REPLAYS + 1] = {0};
    float milliseconds[MAX_REPLAYS] = {0};
    if (replays.rested) usleep(60000);
    for (int i = 0; i <= replays.count; i++) {
        cudaEventCreate(&marks[i]);
        cudaGraphLaunch(ready, stream);
        cudaEventRecord(marks[i], stream);
    }
    cudaStreamSynchronize(stream);
    for (int i = 0; i < replays.count; i++) cudaEventElapsedTime(&milliseconds[i], marks[i], marks[i + 1]);
    for (int i = 0; i <= replays.count; i++) cudaEventDestroy(marks[i]);
    cudaGraphExecDestroy(ready), cudaGraphDestroy(graph);
    qsort(milliseconds, replays.count, sizeof *milliseconds, compare_floats);
    int middle = replays.count / 2;
    return milliseconds[middle] / 1e3 / replays.runs;
}

static double exact_row(const Matrix *matrix, int row, const float *x) {
    float *weights = xmalloc(matrix->cols * sizeof *weights);
    double sum = 0;
    matrix_dequantize(matrix, row, 1, weights);
    for (int i = 0; i < matrix->cols; i++) sum += (double)weights[i] * x[i];
    free(weights);
    return sum;
}

static void add_experts(const Trial *trial, int token, const float *x, double *expected) {
    const TrialShape *shape = &trial->shape;
    const float *logits = trial->logits + (size_t)token * shape->experts;
    float *inner = xmalloc(shape->n * sizeof *inner);
    for (int expert = 0; expert < shape->experts; expert++) {
        int better = 0;
        for (int other = 0; other < shape->experts; other++) better += logits[other] > logits[expert];
        if (better >= shape->top_k) continue;
        const Mlp *mlp = &trial->mlps[expert];
        for (int i = 0; i < shape->n; i++) {
            double gate = exact_row(mlp->gate.matrix, i, x);
            inner[i] = (float)(gate / (1 + exp(-gate)) * exact_row(mlp->up.matrix, i, x));
        }
        for (int i = 0; i < SAMPLED_COLS; i++)
            expected[i] +=
                exact_row(mlp->down.matrix, sampled(i, shape->k), inner) / (1 + expf(-logits[expert]));
    }
    free(inner);
}

static void expect_token(void *context, int sample, int worker) {
    (void)worker;
    Trial *trial = context;
    const TrialShape *shape = &trial->shape;
    int token = sampled(sample, trial->expected_m);
    float *x = xmalloc(shape->k * sizeof *x);
    for (int i = 0; i < shape->k; i++) x[i] = bf16_to_float(trial->x[(size_t)token * shape->k + i]);
    for (int i = 0; i < SAMPLED_COLS; i++)
        trial->expected[sample][i] =
            shape->experts ? 0 : exact_row(trial->mlps->down.matrix, sampled(i, shape->n), x);
    if (shape->experts) add_experts(trial, token, x, trial->expected[sample]);
    free(x);
}

static bool guards_hold(const Trial *trial, int m) {
    uint8_t guards[2][GUARD_BYTES];
    cudaMemcpy(guards[0], trial->out, GUARD_BYTES, cudaMemcpyDeviceToHost);
    cudaMemcpy(guards[1], trial->out + GUARD_BYTES + out_bytes(&trial->shape, m), GUARD_BYTES,
               cudaMemcpyDeviceToHost);
    for (int i = 0; i < 2 * GUARD_BYTES; i++)
        if (guards[i / GUARD_BYTES][i % GUARD_BYTES] != GUARD) return false;
    return true;
}

double trial_error(Trial *trial, int m, const Tiling *tiling) {
    const TrialShape *shape = &trial->shape;
    cudaStream_t stream = trial->device->gpu.stream;
    cudaMemsetAsync(trial->out, GUARD, out_bytes(shape, m) + 2 * (size_t)GUARD_BYTES, stream);
    if (shape->experts) cudaMemsetAsync(trial->out + GUARD_BYTES, 0, out_bytes(shape, m), stream);
    trial_run(trial, m, 0, tiling);
    if (trial->expected_m != m) {
        trial->expected_m = m;
        Pool *pool = pool_open(0);
        pool_run(pool, SAMPLED_TOKENS, expect_token, trial);
        pool_close(pool);
    }
    Error unused;
    if (!device_finish(trial->device, &unused) || !guards_hold(trial, m)) return INFINITY;

    double wrong = 0, size = 0;
    void *row = xmalloc(out_bytes(shape, 1));
    for (int sample = 0; sample < SAMPLED_TOKENS; sample++) {
        cudaMemcpy(row, trial->out + GUARD_BYTES + out_bytes(shape, sampled(sample, m)), out_bytes(shape, 1),
                   cudaMemcpyDeviceToHost);
        for (int i = 0; i < SAMPLED_COLS; i++) {
            int col = sampled(i, out_cols(shape));
            double got = shape->experts ? ((float *)row)[col] : bf16_to_float(((Bf16 *)row)[col]);
            wrong += pow(got - trial->expected[sample][i], 2), size += pow(trial->expected[sample][i], 2);
        }
    }
    free(row);
    return isnan(wrong) ? INFINITY : sqrt(wrong / size);
}
