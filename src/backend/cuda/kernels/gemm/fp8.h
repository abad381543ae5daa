/* The GEMMs of long steps on the FP8 tensor cores, for quantized weights in the usual layout.
 *
 * Codes enter the tensor cores without their scales. Those are applied to the sums of each quantization
 * group, in FP32. FP4 is the exception: see fp8_operands.cuh. The tokens' scales are applied last. */
#pragma once

#include "backend/cuda/kernels/gemm/wgmma.h"
#include "backend/cuda/kernels/rows/fp8_rows.h"

C_BEGIN

/* A block computes so many tokens, which is the longest run that it takes, for FP8_TILE_ROWS rows. */
enum { FP8_WGMMA_TOKENS = 256, FP8_MMA_TOKENS = 128, FP8_TILE_ROWS = 2 * TILE_ROWS };
enum { FP8_WGMMA_THREADS = 3 * 128, FP8_WGMMA_CLUSTER = 2, FP8_MMA_THREADS = 8 * WARP_THREADS };
enum { FP8_RESULT_BUFFER_BYTES = FP8_WGMMA_TOKENS * 128 + 16 };

/* A stage is a column block of the tokens, and then two weight tiles. */
typedef struct {
    int x_bytes, piece_bytes, stage_bytes, stages, shared_bytes;
    bool relays; /* it has the buffers of fp8_relay.cuh. Other codes gain more from a deep ring */
} Fp8Layout;

SHAPE_FUNCTION Fp8Layout fp8_layout(CodeType code, bool wgmma) {
    Fp8Layout layout = {.x_bytes = (int)(wgmma ? FP8_WGMMA_TOKENS : FP8_MMA_TOKENS) * TILE_COLS};
    layout.relays = wgmma && code == CODE_FP8;
    int groups = code == CODE_INT8 ? 1 : layout_max_groups(code);
    layout.piece_bytes = TILE_STRIPS * layout_strip_bytes(code) + groups * layout_group_bytes(code);
    layout.stage_bytes = ROUND_UP(layout.x_bytes + 2 * layout.piece_bytes, 1024);
    /* The wgmma kernel's 8 consumer warps each keep the tokens' scales. */
    int rest = (wgmma ? 8 * FP8_WGMMA_TOKENS * 4 : 0) + (layout.relays ? 2 * FP8_RESULT_BUFFER_BYTES : 0);
    int slot_bytes = layout.stage_bytes + (wgmma ? WGMMA_STAGE_HEADER_BYTES : 0);
    layout.stages = ((wgmma ? 227 * 1024 : PORTABLE_SHARED_BYTES) - rest) / slot_bytes;
    layout.shared_bytes = layout.stages * slot_bytes + rest;
    return layout;
}

/* There are no heads, x_rows or norm. The wgmma kernel's blocks are persistent; the mma kernel has one for
 * each output tile, in a grid of (token tiles in a band, row blocks, bands). */
typedef struct {
    Gemm gemm;        /* without x */
    const uint8_t *x; /* m rows, as in fp8_rows.h */
    int splits;       /* as in WgmmaGemm */
} Fp8Gemm;

void launch_fp8_wgmma_gemm(const Launch *launch, const Fp8Gemm *gemm);
void launch_fp8_mma_gemm(const Launch *launch, const Fp8Gemm *gemm);

/* Whether the current GPU got that kernel. Ada may be running the kernels that were built for Ampere. */
bool has_fp8_mma_kernel(void);
C_END
