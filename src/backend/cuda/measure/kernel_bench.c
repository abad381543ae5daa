#include "backend/cuda/measure/kernel_bench.h"

#include <math.h>
#include <regex.h>

#include "backend/cuda/measure/gemm_case.h"
#include "backend/cuda/plan/gemm_cost.h"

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
    GemmCase *test;
    int wrong;
} Bench;

/* For bench/fit_gemm_costs.py. Only a tiled GEMM of one matrix has the terms of the cost model. */
static void print_work(const Bench *bench, int m, const Tiling *tiling) {
    const Shape *shape = bench->shape;
    MatrixFormat format = bench->format->format;
    FILE *csv = bench->options->csv;
    if (!tiling || shape->experts || tiling->kernel == GEMV_REGISTER || tiling->kernel == GEMV_STREAM) {
        fputs(",,,,,,", csv);
        return;
    }
    Gemm gemm = {.weights = {.code = format.code, .group_shift = __builtin_ctz(format.group | TILE_COLS)},
                 .m = m,
                 .n = shape->n,
                 .k = shape->k};
    GemmWork work = gemm_work(&bench->device.gpu, &gemm, *tiling);
    fprintf(csv, ",%d,%g,%g,%g,%g,%g", code_bits(format.code), work.col_blocks, work.tiles, work.partials,
            work.results, work.reading);
}

static void measure(Bench *bench, int m, const Tiling *tiling, const char *peer) {
    const Shape *shape = bench->shape;
    double error = gemm_case_error(bench->test, m, tiling);
    double time = NAN;
    if (error < GEMM_CASE_TOLERANCE) {
        bool rough = bench->options->sweep;
        int copies = gemm_case_copies(bench->test);
        double first = 1e6 * gemm_case_seconds(bench->test, m, tiling, (Replays){.runs = 1, .count = 1});
        /* Every copy takes its turn, unless one run is so long that the weights hardly count. */
        Replays replays = {.runs = (int)ceil((rough ? 600 : 3000) / first),
                           .count = rough ? 1 : MAX_REPLAYS,
                           .rested = !rough};
        if (first < 200) replays.runs = ROUND_UP(replays.runs, copies);
        for (int pass = 0; pass < (rough ? 1 : 2); pass++)
            time = fmin(time, 1e6 * gemm_case_seconds(bench->test, m, tiling, replays));
    } else {
        bench->wrong++;
    }
    fprintf(bench->options->csv, "%s,%s,%d,%d,%d,%s,%s,%.2f", shape->experts ? "moe_layer" : "gemm",
            shape->name, shape->k, shape->n, m, bench->format->name, peer, time);
    if (bench->options->sweep) print_work(bench, m, tiling);
    fputc('\n', bench->options->csv);
    fflush(bench->options->csv);
}

/* Leaves out tilings far from the number of tokens, and splits where there are blocks enough. */
static void sweep(Bench *bench, int m) {
    const Shape *shape = bench->shape;
    Tiling tilings[MAX_TILINGS];
    int count = list_tilings(&bench->device.gpu, bench->format->format.code, tilings);
    int rows = shape->experts ? CEIL_DIV(3 * m * shape->top_k, 2 * shape->experts) : m;
    int sms = bench->device.gpu.sms;
    for (Tiling *tiling = tilings; tiling < tilings + count; tiling++) {
        if (tiling->tokens > MAX(16, 2 * rows - 1) ||
            tiling->tokens < MIN(rows / 4, tiling->kernel == GEMM_WGMMA ? 128 : 64))
            continue;
        if (!tiling_can_take(*tiling, shape->k, shape->experts) || (tiling->tokens == 8 && rows > 16))
            continue;
        int blocks = CEIL_DIV(shape->n, tiling->rows) *
                     MAX(CEIL_DIV(m, tiling->tokens), MIN(m * shape->top_k, shape->experts));
        for (size_t i = 0; i < COUNT_OF(SPLIT_K_CHOICES) && SPLIT_K_CHOICES[i] * 256 <= shape->k; i++) {
            if (i > 0 && blocks % sms * SPLIT_K_CHOICES[i - 1] >= 3 * sms) break;
            char peer[64];
            tiling->splits = SPLIT_K_CHOICES[i];
            snprintf(peer, sizeof peer, "%s_%dx%d_v%d_s%d", gemm_kernel_label(tiling->kernel), tiling->tokens,
                     tiling->rows, tiling->deep_ring, tiling->splits);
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
    GemmCaseShape test = {.format = bench->format->format,
                          .n = shape->n,
                          .k = shape->k,
                          .experts = shape->experts,
                          .top_k = shape->top_k,
                          .rotate_bytes = (size_t)(shape->experts ? 2400 : 300) * 1000000};
    for (size_t i = 0; i < COUNT_OF(TOKENS); i++)
        if (wanted(bench, TOKENS[i])) test.max_m = TOKENS[i];
    if (!test.max_m) return true;
    if (!cuda_device_open(&bench->device, &bench->options->device, error)) return false;
    bench->test = gemm_case_open(&bench->device, &test, error);
    bool ok = bench->test != NULL;
    for (size_t i = 0; ok && i < COUNT_OF(TOKENS); i++) {
        if (!wanted(bench, TOKENS[i])) continue;
        measure(bench, TOKENS[i], NULL, "nibble");
        if (bench->options->sweep) sweep(bench, TOKENS[i]);
        ok = device_finish(&bench->device, error);
    }
    if (bench->test) gemm_case_close(bench->test);
    cuda_device_close(&bench->device);
    return ok;
}

bool cuda_bench_kernels(const KernelBench *options, Error *error) {
    Bench bench = {.options = options};
    if (regcomp(&bench.only, options->only ? options->only : "", REG_EXTENDED | REG_NOSUB))
        return error_set(error, "--only is \"%s\", which is no regular expression; try flash_o,1,",
                         options->only);
    fprintf(options->csv, "op,shape,K,N,M,format,peer,microseconds%s\n",
            options->sweep ? ",bits,col_blocks,tiles,partials,results,reading" : "");
    bool ok = true;
    for (bench.shape = SHAPES; ok && bench.shape < SHAPES + COUNT_OF(SHAPES); bench.shape++)
        for (bench.format = FORMATS; ok && bench.format < FORMATS + COUNT_OF(FORMATS); bench.format++)
            ok = bench_matrix(&bench, error);
    regfree(&bench.only);
    return ok &&
           (!bench.wrong || error_set(error, "%d results were wrong; their times are nan", bench.wrong));
}
