/* The ring of stages in shared memory, through which the wgmma kernel's feeder passes work to its other
 * warps. */
#pragma once

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/hopper.cuh"

/* What the feeder tells the others with a tile's first stage. That keeps the schedule out of their registers.
 */
struct __align__(16) Task {
    int stages;       /* 0 ends the kernel */
    int strip, parts; /* to take from the next blocks, or -1 to give one */
    int first, count, y_offset;
    uint8_t group_shift;
    bool has_zeros;
};

/* Each of GROUPS warpgroups multiplies STRIPS tiles of weights by TILES tiles of 8 tokens. */
template <CodeType CODE_, int TILES_, int STRIPS_, int GROUPS_, int SHARED_KB, int BLOCKS_, int BATCH_ = 2>
struct WgmmaShape {
    static constexpr int BATCH = BATCH_; /* steps of 16 columns between waits */
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr int TILES = TILES_, STRIPS = STRIPS_, GROUPS = GROUPS_, BLOCKS = BLOCKS_;
    static constexpr int TOKENS = 8 * TILES, HIGH = STRIPS * GROUPS, ROWS = HIGH * TILE_ROWS;
    /* Registers move between whole warpgroups only. Blocks that share a processor have one warp to feed them.
     */
    static constexpr bool LARGE = STRIPS * TILES > 16;
    static constexpr int FEEDERS = LARGE || BLOCKS == 1 ? 128 : 32, THREADS = 128 * GROUPS + FEEDERS;

    /* A stage is a block of columns, or half of one where too few whole ones would fit. */
    static constexpr int HALVES = CODE == CODE_BF16 && LARGE ? 1 : 2, STAGE_COLS = 64 * HALVES;

    /* Tiles of that kind would also ask too much of L2. So two blocks take neighbouring rows, and each
     * fetches half of x for both. */
    static constexpr int CLUSTER = HALVES == 1 ? 2 : 1;

    static constexpr int X_HALF_BYTES = TOKENS * 128, X_BYTES = HALVES * X_HALF_BYTES;
    static constexpr int STRIP_BYTES = L::STRIP_BYTES / 2 * HALVES;
    static constexpr int PIECE_BYTES = TILE_STRIPS * STRIP_BYTES + L::MAX_EXTRA_BYTES;
    static constexpr int STAGE_BYTES = ROUND_UP(X_BYTES + HIGH * PIECE_BYTES, 1024);
    static constexpr int STAGES = SHARED_KB * 1024 / STAGE_BYTES;
    static constexpr int SHARED_BYTES = STAGES * (STAGE_BYTES + 16 + sizeof(Task));
    static_assert(STAGES >= 2);
};

#if HOPPER_CODE
/* A place in the ring. A stage's `full` barrier ends a phase when its bytes have landed, and its `vacant`
 * barrier when every thread has used them. */
template <typename S> struct Ring {
    uint32_t base;
    int stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t bytes() const { return base + stage * S::STAGE_BYTES; }
    __device__ __forceinline__ uint32_t full() const {
        return base + S::STAGES * S::STAGE_BYTES + stage * 16;
    }
    __device__ __forceinline__ uint32_t vacant() const { return full() + 8; }
    __device__ __forceinline__ Task *task() const {
        return (Task *)__cvta_shared_to_generic(base + S::STAGES * (S::STAGE_BYTES + 16)) + stage;
    }
    /* Each thread gives a stage back to its own block, and each warp to the partner, which writes x there
     * too. */
    DEVICE void give_back_if(bool wanted, uint32_t vacant) {
        barrier_arrive_if(wanted, vacant);
        if (S::CLUSTER == 2) barrier_arrive_at_partner_if(wanted && threadIdx.x % 32 == 0, vacant);
    }
    __device__ __forceinline__ void advance() {
        if (++stage == S::STAGES) stage = 0, parity ^= 1;
    }
};
#endif
