/* The inner loops of one instruction set. They are pure functions, and the bits of a result never depend on
 * the other rows of the call, which is what makes a reply independent of its batch. */
#pragma once

#include "backend/cpu/packed.h"
#include "base/error.h"

/* `rows` rows of floats, `stride` floats apart. */
typedef struct {
    float *data;
    size_t stride;
    int rows;
} Floats;

static inline float *floats_row(Floats floats, int row) { return floats.data + row * floats.stride; }

/* `count` vectors of `width` values, anywhere in memory, as `store` wrote them. */
typedef struct {
    const void *const *at;
    int count, width;
} Stored;

/* Bytes from one prepared input to the next. The extra line keeps them out of each other's cache sets. */
static inline size_t input_bytes(int cols) { return (size_t)(cols + BLOCK_COLS - 1) / BLOCK_COLS * 128 + 64; }

typedef struct {
    const char *name;

    /* Turns a vector, already in the matrix's column order, into what `multiply` reads. The form depends only
     * on the matrix's code type and columns. */
    void (*prepare)(const Matrix *matrix, const float *x, void *input);
    /* out[r][n] = row n of the panel times input r */
    void (*multiply)(const Packed *packed, int panel, const void *inputs, int rows, float out[][PANEL_ROWS]);

    size_t value_bytes; /* of a stored value */
    void (*store)(const float *x, int count, void *out);
    /* out[r][i] = x[r] . vectors[i] */
    void (*dots)(Floats x, Stored vectors, Floats out);
    /* out[r] += sum over i of weights[r][i] * vectors[i] */
    void (*mix)(Floats weights, Stored vectors, Floats out);

    /* Skips NaNs, and is -inf if nothing is left. */
    float (*largest)(const float *x, int count);
    /* out = exp(x - shift), for x <= shift; returns the sum. out may be x. */
    float (*exp_sum)(const float *x, int count, float shift, float *out);
    /* gate = silu(gate) * up */
    void (*swiglu)(float *gate, const float *up, int count);
} Kernels;

extern const Kernels PLAIN_KERNELS;
extern const Kernels AVX2_KERNELS; /* on x86-64 only */

/* `isa` as in CpuOptions. */
const Kernels *kernels_choose(const char *isa, Error *error);
