/* The reference kernels: exact weights and FP32 everywhere, for any processor. */
#include <math.h>

#include "backend/cpu/kernels.h"
#include "backend/fp8_inputs.h"
#include "base/memory.h"

static void prepare(const Matrix *matrix, const float *x, void *input) {
    memcpy(input, x, matrix->cols * sizeof *x);
}

/* Spelled out as a vector type, because GCC left to itself vectorizes along k and runs far slower. */
typedef float Quad __attribute__((vector_size(4 * sizeof(float))));

static void add_block(float weights[][PANEL_ROWS], const float *x, int count, float out[PANEL_ROWS]) {
    Quad sums[PANEL_ROWS / 4] = {0};
    for (int k = 0; k < count; k++)
        for (int q = 0; q < PANEL_ROWS / 4; q++) {
            Quad column;
            memcpy(&column, weights[k] + 4 * q, sizeof column);
            sums[q] += column * x[k];
        }
    for (int n = 0; n < PANEL_ROWS; n++) out[n] += sums[n / 4][n % 4];
}

static void multiply_by(const Packed *packed, WeightRule *rule, int panel, const void *inputs, int rows,
                        float out[][PANEL_ROWS]) {
    int cols = packed->matrix->cols;
    size_t stride = input_bytes(cols) / sizeof(float);
    _Alignas(Quad) float weights[BLOCK_COLS][PANEL_ROWS];
    memset(out, 0, rows * sizeof *out);
    for (int first = 0; first < cols; first += BLOCK_COLS) {
        int count = packed_expand(packed, rule, panel, first, weights);
        for (int r = 0; r < rows; r++)
            add_block(weights, (const float *)inputs + r * stride + first, count, out[r]);
    }
}

static void multiply(const Packed *packed, int panel, const void *inputs, int rows, float out[][PANEL_ROWS]) {
    multiply_by(packed, NULL, panel, inputs, rows, out);
}

static void multiply_rounded(const Packed *packed, int panel, const void *inputs, int rows,
                             float out[][PANEL_ROWS]) {
    multiply_by(packed, round_weight_to_fp8, panel, inputs, rows, out);
}

static void store(const float *x, int count, void *out) { memcpy(out, x, count * sizeof *x); }

/* Several partial sums, because a compiler may not reorder a single one to vectorize it. */
static float dot(const float *a, const float *b, int count) {
    enum { LANES = 8 };
    float sums[LANES] = {0}, sum = 0;
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum;
}

static void dots(Floats x, Stored vectors, Floats out) {
    for (int r = 0; r < x.rows; r++)
        for (int i = 0; i < vectors.count; i++)
            floats_row(out, r)[i] =
                dot(floats_row(x, r), stored_vector(&vectors, i, sizeof(float)), vectors.width);
}

static void dots_across(Floats x, Stored vectors, Floats out) {
    for (int r = 0; r < x.rows; r++)
        for (int i = 0; i < vectors.count; i += PAGE_TOKENS) {
            float *sums = memset(floats_row(out, r) + i, 0, PAGE_TOKENS * sizeof(float));
            float(*page)[PAGE_TOKENS] = (void *)vectors.pages[i / PAGE_TOKENS];
            for (int d = 0; d < vectors.width; d += BLOCK_COLS)
                add_block(page + d, floats_row(x, r) + d, MIN(BLOCK_COLS, vectors.width - d), sums);
        }
}

static void mix(Floats weights, Stored vectors, Floats out) {
    for (int r = 0; r < weights.rows; r++) {
        float *restrict sums = floats_row(out, r);
        for (int i = 0; i < vectors.count; i++) {
            const float *vector = stored_vector(&vectors, i, sizeof(float)),
                        weight = floats_row(weights, r)[i];
            for (int d = 0; d < vectors.width; d++) sums[d] += weight * vector[d];
        }
    }
}

static float largest(const float *x, int count) {
    float most = -INFINITY;
    for (int i = 0; i < count; i++) most = x[i] > most ? x[i] : most;
    return most;
}

static float exp_sum(const float *x, int count, float shift, float *out) {
    double sum = 0;
    for (int i = 0; i < count; i++) sum += out[i] = expf(x[i] - shift);
    return (float)sum;
}

static void swiglu(float *gate, const float *up, int count) {
    for (int i = 0; i < count; i++) gate[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
}

static void delta_rule(Floats state, const DeltaToken *token, float *out) {
    for (size_t j = 0; j < state.stride; j++) {
        float recalled = 0;
        for (int i = 0; i < state.rows; i++)
            recalled += (floats_row(state, i)[j] *= token->decays[i]) * token->k[i];
        float change = token->beta * (token->v[j] - recalled);
        out[j] = 0;
        for (int i = 0; i < state.rows; i++)
            out[j] += (floats_row(state, i)[j] += token->k[i] * change) * token->q[i];
    }
}

const Kernels PLAIN_KERNELS = {.name = "plain",
                               .prepare = prepare,
                               .multiply = multiply,
                               .value_bytes = sizeof(float),
                               .store = store,
                               .dots = dots,
                               .dots_across = dots_across,
                               .mix = mix,
                               .largest = largest,
                               .exp_sum = exp_sum,
                               .swiglu = swiglu,
                               .delta_rule = delta_rule};

const Kernels FP8_WEIGHT_KERNELS = {.prepare = prepare, .multiply = multiply_rounded};
