/* Picks a GEMM's kernel from its shape and the GPU's description. Nothing is timed at start-up;
 * `nibble bench kernels --sweep` shows how the choice compares with all others. */
#pragma once

#include "backend/cuda/kernels/gemm/mma.h"
#include "backend/cuda/plan/gpu.h"

typedef enum { GEMV_REGISTER, GEMV_STREAM, GEMM_MMA, GEMM_WGMMA } GemmKernel;

/* A kernel, a block's share of the results, and how finely it may split k. */
typedef struct {
    GemmKernel kernel;
    int tokens, rows;
    int tile;       /* for the two GEMM kernels: the index in their table */
    bool deep_ring; /* for GEMV_STREAM */
    int splits;     /* 1 keeps every sum in one block, unless GEMV_STREAM's x does not fit */
} Tiling;

enum { MAX_TILINGS = 64 };

/* What the planner tries, and so what the benchmark's sweep times. */
static const int SPLIT_K_CHOICES[] = {1, 2, 3, 4, 6, 8, 16};

/* Fills `list` with every kernel that this GPU has for the code, and returns their number. */
int list_tilings(const Gpu *gpu, CodeType code, Tiling list[MAX_TILINGS]);

/* Whether a listed kernel takes a GEMM with k columns. */
bool tiling_can_take(Tiling tiling, int k, bool experts);

/* As users know it: "held", "matvec", "mma" or "wgmma". */
const char *gemm_kernel_label(GemmKernel kernel);

/* A model's layers repeat a few shapes, so a step remembers its latest choices. Start from zeros. */
enum { TILING_KEY_INTS = 8, CACHED_TILINGS = 16 };

typedef struct {
    int keys[CACHED_TILINGS][TILING_KEY_INTS];
    Tiling tilings[CACHED_TILINGS];
    unsigned added;
} TilingCache;

Tiling choose_tiling(const Gpu *gpu, const Gemm *gemm, TilingCache *cache);

/* For a matrix that can spare a small one its own launch, if both go to the streaming GEMV. */
Tiling choose_paired_tiling(const Gpu *gpu, const Gemm *gemm, TilingCache *cache);

/* The longest run to make when `rows` are dealt among `experts`, with a bit in `codes` for each CodeType. */
int choose_run_rows(const Gpu *gpu, int rows, int experts, unsigned codes);
