/* The main loops of the FP8 wgmma GEMM. Each multiplies `count` stages for a tile's first TOKENS tokens. A
 * weight tile has one Fp8Group. */
#pragma once

#include "backend/cuda/kernels/gemm/fp8_operands.cuh"
#include "backend/cuda/kernels/gemm/wgmma_ring.cuh"

#if HOPPER_CODE
/* As hopper.cuh's wgmma, for 32 columns of E4M3 codes. */
// clang-format off
#define DEFINE_FP8_WGMMA(TILES, N, OPERANDS) \
    template <bool ADDS> DEVICE void fp8_wgmma(float (&d)[TILES][4], const uint32_t (&a)[4], uint32_t b) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" NAMES_##TILES "}, " OPERANDS \
                     ";" : ACC_##TILES(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
                     "l"(DESCRIPTOR_HIGH | b), "n"((int)ADDS)); \
    }
DEFINE_FP8_WGMMA(8, 64, "{%32, %33, %34, %35}, %36, %37, 1, 1")
DEFINE_FP8_WGMMA(16, 128, "{%64, %65, %66, %67}, %68, %69, 1, 1")
// clang-format on

using StageOperands = uint32_t[FP8_STEPS][4];

/* A warp's strip of the weights in the ring. */
template <typename S> struct StripReader {
    const uint8_t *first_tile;
    TiledMatrix format;
    int codes_at, pair;

    __device__ __forceinline__ StripReader(const uint8_t *shared, bool has_zeros, int warp)
        : first_tile(shared + S::X_BYTES + warp / 4 * S::PIECE_BYTES), format{.group_shift = 7,
                                                                              .has_zeros = has_zeros},
          codes_at(keep_in_register(warp % 4 * S::STRIP_BYTES + threadIdx.x % 32 * 16)),
          pair(keep_in_register(warp % 4 * 8 + threadIdx.x % 32 / 4)) {}

    /* Waits for the stage. */
    __device__ __forceinline__ Fp8Group<S::CODE> read(const Ring<S> &ring, StageOperands &a) const {
        const uint8_t *tile = first_tile + ring.stage * S::STAGE_BYTES;
        mbarrier_wait(ring.full(), ring.parity);
        Codes<S::CODE> halves[2];
        halves[0].load(tile + codes_at);
        halves[1].load(tile + codes_at + S::STRIP_BYTES / 2);
        Fp8Group<S::CODE> group(tile, format, pair, 0);
#pragma unroll
        for (int step = 0; step < FP8_STEPS; step++) group.operand(halves[step / 2], step, a[step]);
        return group;
    }
};

/* Issues a stage's products for chunk `index` of the tokens. Unless it ADDS, the old sums do not count. */
template <bool ADDS, int TILES>
DEVICE void start_chunk(float (&sums)[TILES][4], const StageOperands &a, uint32_t stage, int index) {
    uint32_t x = swizzled_descriptor(stage) + index * TILES * 8 * TILE_COLS / 16;
    wgmma_fence();
    fp8_wgmma<ADDS>(sums, a[0], x);
#pragma unroll
    for (int step = 1; step < FP8_STEPS; step++) fp8_wgmma<true>(sums, a[step], x + 2 * step);
    wgmma_commit();
}

template <int TILES, int ALL> DEVICE auto &chunk_of(float (&acc)[ALL][4], int index) {
    return *(float(*)[TILES][4])acc[index * TILES];
}

/* A stage's sums start from zero, and are then scaled and added to the accumulators. Registers have room for
 * those of half the tokens, and the other warpgroup keeps the tensor cores busy meanwhile. */
template <typename S, int TOKENS>
DEVICE void add_scaled_stages(const StripReader<S> &strip, int count, Ring<S> &ring,
                              float (&acc)[S::TILES][4]) {
    constexpr int TILES = MIN(TOKENS / 8, S::TILES / 2);
    constexpr int CHUNKS = TOKENS / 8 / TILES;
    float sums[TILES][4];
#pragma unroll 1
    for (; count > 0; count--, ring.advance()) {
        StageOperands a;
        Fp8Group<S::CODE> group = strip.read(ring, a);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            start_chunk<false>(sums, a, ring.address(), chunk);
            wgmma_wait<0>();
            if (chunk == CHUNKS - 1) ring.release_if(true, ring.empty());
            fence_registers(sums);
#pragma unroll
            for (int i = 0; i < TILES; i++) add_scaled(group, sums[i], acc[chunk * TILES + i]);
            fence_registers(chunk_of<TILES>(acc, chunk));
        }
    }
}

/* The accumulators count in units of the latest scale, and are converted before each stage. That leaves the
 * registers to read the next stage while this one is multiplied, but sums keep only the tensor cores' 14
 * bits.
 */
template <typename S, int TOKENS>
DEVICE void rescale_between_stages(const StripReader<S> &strip, int count, Ring<S> &ring,
                                   float (&acc)[S::TILES][4]) {
    constexpr int TILES = MAX(TOKENS / 16, 8);
    constexpr int CHUNKS = TOKENS / 8 / TILES;
    constexpr float LEAST_UNIT = 1e-20F;
    StageOperands a[2];
    float units[2] = {1, 1};
    float factors[2];
    auto read = [&](StageOperands &to) {
        Fp8Group<S::CODE> group = strip.read(ring, to);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float unit = fabsf(group.scales[row]) < LEAST_UNIT ? LEAST_UNIT : group.scales[row];
            factors[row] = units[row] * rcp_approx(unit);
            units[row] = unit;
        }
    };
    auto multiply = [&](const StageOperands &own, StageOperands &next, bool more) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            auto &sums = chunk_of<TILES>(acc, chunk);
            fence_registers(sums);
#pragma unroll
            for (int i = 0; i < 4 * TILES; i++) sums[i / 4][i % 4] *= factors[i % 4 / 2];
            fence_registers(sums);
            start_chunk<true>(sums, own, ring.address(), chunk);
        }
        uint32_t empty = ring.empty();
        ring.advance();
        if (more) read(next);
        wgmma_wait<0>();
        ring.release_if(true, empty);
    };
    read(a[0]);
#pragma unroll 1
    for (; count > 0; count -= 2) {
        multiply(a[0], a[1], count > 1);
        if (count > 1) multiply(a[1], a[0], count > 2);
    }
    fence_registers(acc);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; i++) acc[i / 4][i % 4] *= units[i % 4 / 2];
}
#endif
