/* y = x W^T for tiled weights: one matrix, one matrix for each head, or one expert for each run of rows (a
 * grouped GEMM). Accumulators are FP32, and partial sums are added in a fixed order. */
#pragma once

#include "backend/cuda/kernels/weights/layout.h"

C_BEGIN

/* What becomes of v = scale * accumulator + bias. */
typedef enum {
    EPILOGUE_BF16,
    EPILOGUE_F32,
    EPILOGUE_ADD,   /* FP32: y += v */
    EPILOGUE_GLU,   /* BF16: y[j] = silu(v[2j]) * v[2j + 1], for interleaved gate and up rows */
    EPILOGUE_GATED, /* BF16: y = silu(y) * v, where y holds the gate */
} Epilogue;

/* Rows first to first + count - 1 of x and y go through one expert. A count of 0 is an unused entry. */
typedef struct __attribute__((aligned(16))) {
    int32_t expert, first, count;
} ExpertRun;

/* The split-K workspace, through which blocks that share an output tile pass their partial sums. All its
 * bytes start as 0xFF, and each launch leaves them so. Launches that run at the same time need one each. */
enum { SPLIT_K_FLOATS = 12 << 20 };

/* An RMS norm that the GEMV kernels apply as they read their input. */
typedef struct {
    const float *weight; /* NULL for none */
    float eps;
    const float *x; /* read instead of Gemm.x */
    int stride;
} InputNorm;

typedef struct {
    /* With `experts`, only the code counts: experts of other codes are left to another launch. */
    TiledMatrix weights;
    int m, n, k; /* k is a multiple of 8. An odd n writes one more column. */

    const Bf16 *x; /* rows start on 16-byte boundaries */
    void *y;
    int x_stride, y_stride; /* in elements; y_stride is even */
    Epilogue epilogue;
    float scale;
    float limit;       /* as in Mlp. With EPILOGUE_BF16 the results are gates */
    const float *bias; /* [n, rounded up to even], or NULL */

    /* Head h has its own matrix, right after that of h - 1, and its x and y start h steps into a row. */
    int heads; /* 0 for one matrix */
    int x_head_step, y_head_step;

    const TiledMatrix *experts; /* or NULL */
    size_t expert_step;         /* if they are alike, the bytes from `weights` to the next; else 0 */
    const ExpertRun *runs;      /* [run_count], none longer than run_rows */
    const int32_t *used_runs;   /* the first so many have rows */
    int run_count, run_rows;
    int likely_experts;    /* the number of experts, if most will have a run; or 0 */
    bool runs_ready;       /* scheduled: the runs may be read before the PDL wait */
    const int32_t *x_rows; /* row i reads x's row x_rows[i]; or NULL */

    float *split_k;    /* scheduled: the workspace of the launch's stream */
    bool late_trigger; /* scheduled: it triggers the next launch only after its own PDL wait */

    InputNorm norm;
    SpinGuard guard;
} Gemm;

/* Output tiles along m: one for each expert's run, or else for each `tokens` rows of each head. */
static inline int gemm_token_tiles(const Gemm *gemm, int tokens) {
    return gemm->experts ? gemm->run_count : CEIL_DIV(gemm->m, tokens) * MAX(gemm->heads, 1);
}

/* Of one matrix, or of all heads' matrices, without their scales. */
static inline int64_t gemm_code_bytes(const Gemm *gemm) {
    return (int64_t)gemm->n * gemm->k * MAX(gemm->heads, 1) * code_bits((CodeType)gemm->weights.code) / 8;
}
C_END
