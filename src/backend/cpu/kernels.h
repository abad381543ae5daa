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

enum { PAGE_TOKENS = 16 };

/* `count` vectors of `width` values as `store` wrote them, PAGE_TOKENS to a page and `stride` values apart.
 */
typedef struct {
    const void *const *pages;
    const void *const *ahead; /* as many pages that are needed next, which a kernel may prefetch */
    int count, width, stride;
} Stored;

static inline const void *stored_vector(const Stored *vectors, int i, size_t value_bytes) {
    return (const uint8_t *)vectors->pages[i / PAGE_TOKENS] +
           value_bytes * (i % PAGE_TOKENS) * vectors->stride;
}

/* Whether the vector kernels multiply such codes as integers. */
static inline bool takes_8_bit_inputs(CodeType code) {
    return code == CODE_INT4 || code == CODE_INT8 || code == CODE_FP4;
}

/* Bytes from one prepared input to the next. The extra line keeps them out of each other's cache sets. */
static inline size_t input_bytes(int cols) { return (size_t)(cols + BLOCK_COLS - 1) / BLOCK_COLS * 128 + 64; }

/* One token's part in one head of the delta rule. */
typedef struct {
    const float *q, *k, *v;
    const float *decays; /* one for each value of k */
    float beta;
} DeltaToken;

typedef struct {
    const char *name;
    bool wide_vectors; /* of 512 bits, which multiply about twice as fast as narrower ones */

    /* Turns a vector, already in the matrix's column order, into what `multiply` reads. The form depends only
     * on the matrix's code type and columns. */
    void (*prepare)(const Matrix *matrix, const float *x, void *input);
    /* What `prepare` rounds away for 8-bit inputs, or NULL if it rounds nothing. out may be x. */
    void (*remainder)(const float *x, int count, float *out);
    /* out[r][n] = row n of the panel times input r */
    void (*multiply)(const Packed *packed, int panel, const void *inputs, int rows, float out[][PANEL_ROWS]);

    size_t value_bytes; /* of a stored value */
    void (*store)(const float *x, int count, void *out);
    /* out[r][i] = x[r] . vectors[i] */
    void (*dots)(Floats x, Stored vectors, Floats out);
    /* The same for pages that are transposed, [width][PAGE_TOKENS], so that no sum crosses lanes. It may
     * write anything to the rest of the last page's results. */
    void (*dots_across)(Floats x, Stored vectors, Floats out);
    /* out[r] += sum over i of weights[r][i] * vectors[i] */
    void (*mix)(Floats weights, Stored vectors, Floats out);

    /* Skips NaNs, and is -inf if nothing is left. */
    float (*largest)(const float *x, int count);
    /* out = exp(x - shift), for x <= shift; returns the sum. out may be x. */
    float (*exp_sum)(const float *x, int count, float shift, float *out);
    /* gate = silu(gate) * up */
    void (*swiglu)(float *gate, const float *up, int count);

    /* S = diag(decays) S; S += k (beta * (v - S^T k))^T; out = S^T q. The state S has a row for each value of
     * k, and a stride that is the length of v, a multiple of 16. */
    void (*delta_rule)(Floats state, const DeltaToken *token, float *out);
} Kernels;

extern const Kernels PLAIN_KERNELS;
extern const Kernels AVX2_KERNELS, AVX512_KERNELS; /* on x86-64 only */
extern const Kernels NEON_KERNELS, I8MM_KERNELS;   /* on ARM64 only */

/* Only the plain GEMM, on weights that are rounded as in fp8_inputs.h. */
extern const Kernels FP8_WEIGHT_KERNELS;

/* `isa` as in CpuOptions. */
const Kernels *kernels_choose(const char *isa, Error *error);
