/* y = x W^T for packed weights: one matrix, one matrix for each head, or one expert for each run of rows.
 * Sums are FP32 and meet in a fixed order. */
#pragma once

#include "backend/cuda/kernels/packed.h"

C_BEGIN

/* What becomes of v = scale * sum + bias. */
typedef enum {
    OUT_BF16,
    OUT_F32,
    OUT_ADD,   /* FP32: y += v */
    OUT_GLU,   /* BF16: y[j] = silu(v[2j]) * v[2j + 1], for interleaved gate and up rows */
    OUT_GATED, /* BF16: y = silu(y) * v, where y holds the gate */
} Output;

/* Rows first to first + count - 1 of x and y go through one expert. A count of 0 is an unused entry. */
typedef struct __attribute__((aligned(16))) {
    int32_t expert, first, count;
} ExpertRun;

/* Blocks that share an output tile pass their sums through this many floats. All its bytes start as 0xFF, and
 * each launch leaves them so. */
enum { SPLIT_FLOATS = 12 << 20 };

/* An RMS norm that the held and matvec kernels apply as they read x. */
typedef struct {
    const float *weight; /* NULL for none */
    float eps;
    const float *x; /* read in the product's x's stead; see can_fuse_norm */
    int stride;
} InputNorm;

typedef struct {
    /* With `experts`, only the code counts: experts of other codes are left to another launch. */
    Packed weights;
    int m, n, k; /* k is a multiple of 8. An odd n writes one more column. */

    const Bf16 *x; /* rows start on 16-byte boundaries */
    void *y;
    int x_stride, y_stride; /* in elements; y_stride is even */
    Output output;
    float scale;
    const float *bias; /* [n, rounded up to even], or NULL */

    /* Head h has its own matrix, right after that of h - 1, and its x and y start h steps into a row. */
    int heads; /* 0 for a plain product */
    int x_head_step, y_head_step;

    const Packed *experts;    /* or NULL */
    size_t expert_step;       /* if they are alike, the bytes from `weights` to the next; else 0 */
    const ExpertRun *runs;    /* [run_count], none longer than run_rows */
    const int32_t *used_runs; /* the first so many have rows */
    int run_count, run_rows;
    int likely_experts;    /* the number of experts, if most will have a run; or 0 */
    bool runs_ready;       /* an earlier kernel with release_late has read the runs */
    const int32_t *x_rows; /* row i reads x's row x_rows[i]; or NULL */

    float *split;

    bool release_late; /* the next kernel starts only once this one's inputs are complete */

    InputNorm norm;
} Matmul;

typedef enum { FAMILY_HELD, FAMILY_MATVEC, FAMILY_MMA, FAMILY_WGMMA } Family;

/* A kernel, named by a block's share of the product, and how finely it may split k. */
typedef struct {
    Family family;
    int tokens, rows;
    int variant;
    int splits; /* 1 keeps every sum in one block, unless matvec's x does not fit */
} Tiling;

enum { MAX_TILINGS = 64 };

/* The variant of an mma tiling is the number of warps that share each sum. Every code has tiles with two. */
enum { MMA_TWO_SUMS = 2 };

/* matvec gives each of 8 warps a ring, deep in variant 1, and x has the rest of its shared memory. */
enum { MATVEC_TOKENS = 8, MATVEC_RING = 4864, MATVEC_DEEP_RING = 8192, MATVEC_SHARED_BYTES = 98 * 1024 };

/* In the held kernel, each of up to HELD_TEAM warps has HELD_COLS columns of a strip. It takes no experts. */
enum { HELD_COLS = 2 * TILE_COLS, HELD_TEAM = 8, HELD_TOKENS = 8, HELD_NORMED_TOKENS = 4 };

enum { MATVEC_PAIR_VALUES = 16384 };

/* Each family adds to `list` the kernels that it has for a code, and returns the new count. */
int matvec_tilings(Tiling *list, int count);
int mma_tilings(CodeType code, Tiling *list, int count);
int wgmma_tilings(CodeType code, Tiling *list, int count);

/* The tiling must be on its family's list, and have at least run_rows tokens if there are experts. */
void launch_held(const Gpu *gpu, const Matmul *matmul);
void launch_matvec(const Gpu *gpu, const Matmul *matmul, Tiling tiling);
void launch_matmul_mma(const Gpu *gpu, const Matmul *matmul, Tiling tiling);
void launch_matmul_wgmma(const Gpu *gpu, const Matmul *matmul, Tiling tiling);

/* Two products of one x in one launch. It has up to MATVEC_TOKENS rows, and MATVEC_PAIR_VALUES in all. */
void launch_matvec_pair(const Gpu *gpu, const Matmul *first, const Matmul *second);
C_END
