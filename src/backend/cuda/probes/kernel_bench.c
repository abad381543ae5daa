#include "backend/cuda/probes/kernel_bench.h"

#include <math.h>
#include <regex.h>

#include "backend/cuda/probes/trial.h"
#include "backend/cuda/tiling.h"

typedef struct {
    const char *name;
    int k, n, experts, top_k;
} Shape;

typedef struct {
    const char *name;
    MatrixFormat format;
} Format;

static const Shape SHAPES[] = {
    {"flash_q_b", 768, 5120, 0, 0},          {"flash_o", 5120, 2048, 0, 0},
    {"flash_dense_down", 10240, 2048, 0, 0}, {"flash_dense_gate_up", 2048, 20480, 0, 0},
    {"glm47_tp4_qkv", 5120, 3584, 0, 0},     {"glm47_tp4_o", 3072, 5120, 0, 0},
    {"flash_moe", 2048, 1536, 64, 4},        {"cmda_o", 12288, 12288, 0, 0},
    {"cmda_qkv", 12288, 14336, 0, 0},        {"cmda_down", 36864, 12288, 0, 0},
    {"cmda_gate_up", 12288, 73728, 0, 0},
};

static const Format FORMATS[] = {
    {"w4a16_g128_zp", {CODE_INT4, SCALE_BF16, 128, true}},
    {"w4a16_g128_sym", {CODE_INT4, SCALE_BF16, 128, false}},
    {"w4a16_g32_sym", {CODE_INT4, SCALE_BF16, 32, false}},
    {"w8a16_g128_sym", {CODE_INT8, SCALE_BF16, 128, false}},
    {"bf16", {CODE_BF16, SCALE_BF16, 0, false}},
};

static const int TOKENS[] = {1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192};

typedef struct {
    const KernelBench *options;
    regex_t only;
    const Shape *shape;
    const Format *format;
    CudaDevice device;
    Trial *trial;
    int wrong;
} Bench;

static void measure(Bench *bench, int m, const Tiling *tiling, const char *peer) {
    const Shape *shape = bench->shape;
    double error = trial_error(bench->trial, m, tiling), time = NAN;
    if (error < TRIAL_TOLERANCE) {
        bool rough = bench->options->sweep;
        int copies = trial_copies(bench->trial);
        double first = 1e6 * trial_seconds(bench->trial, m, tiling, (Replays){1, 1, false});
        /* Every copy takes its turn, unless one run is so long that the weights hardly count. */
        Replays replays = {(int)ceil((rough ? 600 : 3000) / first), rough ? 1 : MAX_REPLAYS, !rough};
        if (first < 200) replays.runs = ROUND_UP(replays.runs, copies);
        for (int pass = 0; pass < (rough ? 1 : 2); pass++)
            time = fmin(time, 1e6 * trial_seconds(bench->trial, m, tiling, replays));
    } else {
        bench->wrong++;
    }
    fprintf(bench->options->csv, "%s,%s,%d,%d,%d,%s,%s,%.2f\n", shape->experts ? "moe_layer" : "gemm",
            shape->name, shape->k, shape->n, m, bench->format->name, peer, time);
    fflush(bench->options->csv);
}

/* Leaves out tilings far from the number of tokens, and splits where there are blocks enough. */
static void sweep(Bench *bench, int m) {
    static const int SPLITS[] = {1, 2, 3, 4, 6, 8, 16};
    const Shape *shape = bench->shape;
    Tiling tilings[MAX_TILINGS];
    int count = list_tilings(&bench->device.gpu, bench->format->format.code, tilings);
    int rows = shape->experts ? CEIL_DIV(3 * m * shape->top_k, 2 * shape->experts) : m;
    int processors = bench->device.gpu.processors;
    for (Tiling *tiling = tilings; tiling < tilings + count; tiling++) {
        if (tiling->tokens > MAX(16, 2 * rows - 1) ||
            tiling->tokens < MIN(rows / 4, tiling->family == FAMILY_WGMMA ? 128 : 64))
            continue;
        if (!can_take(*tiling, shape->k, shape->experts) || (tiling->tokens == 8 && rows > 16)) continue;
        int blocks = CEIL_DIV(shape->n, tiling->rows) *
                     MAX(CEIL_DIV(m, tiling->tokens), MIN(m * shape->top_k, shape->experts));
        for (size_t i = 0; i < COUNT_OF(SPLITS) && SPLITS[i] * 256 <= shape->k; i++) {
            if (i > 0 && blocks % processors * SPLITS[i - 1] >= 3 * processors) break;
            char peer[64];
            tiling->splits = SPLITS[i];
            snprintf(peer, sizeof peer, "%s_%dx%d_v%d_s%d", family_name(tiling->family), tiling->tokens,
                     tiling->rows, tiling->variant, tiling->splits);
            measure(bench, m, tiling, peer);
        }
    }
}

static bool wanted(const Bench *bench, int m) {
    char name[128];
    snprintf(name, sizeof name, "%s,%d,%s", bench->shape->name, m, bench->format->name);
    return regexec(&bench->only, name, 0, NULL, 0) == 0;
}

static bool bench_matrix(Bench *bench, Error *error) {
    const Shape *shape = bench->shape;
    TrialShape trial = {bench->format->format,
                        false,
                        shape->n,
                        shape->k,
                        0,
                        shape->experts,
                        shape->top_k,
                        (size_t)(shape->experts ? 2400 : 300) * 1000000};
    for (size_t i = 0; i < COUNT_OF(TOKENS); i++)
        if (wanted(bench, TOKENS[i])) trial.max_m = TOKENS[i];
    if (!trial.max_m) return true;
    if (!cuda_device_open(&bench->device, &(CudaOptions){.kernel = bench->options->kernel}, error))
        return false;
    bench->trial = trial_open(&bench->device, &trial, error);
    bool ok = bench->trial != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(TOKENS); i++) {
        if (!wanted(bench, TOKENS[i])) continue;
        measure(bench, TOKENS[i], NULL, "nibble");
        if (bench->options->sweep) sweep(bench, TOKENS[i]);
        ok = device_finish(&bench->device, error);
    }
    if (bench->trial) trial_close(bench->trial);
    cuda_device_close(&bench->device);
    return ok;
}

bool cuda_bench_kernels(const KernelBench *options, Error *error) {
    Bench bench = {.options = options};
    if (regcomp(&bench.only, options->only ? options->only : "", REG_EXTENDED | REG_NOSUB))
        return error_set(error, "--only is \"%s\", which is no regular expression; try flash_o,1,",
                         options->only);
    fputs("op,shape,K,N,M,format,peer,microseconds\n", options->csv);
    bool ok = true;
    for (bench.shape = SHAPES; ok && bench.shape < SHAPES + COUNT_OF(SHAPES); bench.shape++)
        for (bench.format = FORMATS; ok && bench.format < FORMATS + COUNT_OF(FORMATS); bench.format++)
            ok = bench_matrix(&bench, error);
    regfree(&bench.only);
    return ok &&
           (!bench.wrong || error_set(error, "%d results were wrong; their times are nan", bench.wrong));
}
