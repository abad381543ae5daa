/* The ring of stages in shared memory, through which the wgmma GEMM's producer passes work to its consumers.
 * All the stages come first, then a full and an empty mbarrier for each, and then a TileHeader for each. */
#pragma once

#include "backend/cuda/kernels/common/hopper.cuh"
#include "backend/cuda/kernels/gemm/wgmma.h"
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* What the producer tells the consumers with a tile's first stage. That keeps the scheduler out of their
 * registers. */
struct __align__(16) TileHeader {
    int stages;                 /* 0 ends the kernel */
    int strip;                  /* the block's first */
    int partials;               /* to add from the next blocks, or -1 to publish one */
    int first, count, y_offset; /* as in TokenTile */
    uint8_t group_shift;        /* these as in TiledMatrix */
    bool has_zeros;
};

static_assert(16 + sizeof(TileHeader) == WGMMA_STAGE_HEADER_BYTES);

/* Each consumer warpgroup multiplies one tile of weights by TILES tiles of 8 tokens. */
template <CodeType CODE_, int TILE_INDEX> struct WgmmaShape {
    using L = Layout<CODE_>;
    static constexpr CodeType CODE = CODE_;
    static constexpr WgmmaTile TILE = WGMMA_TILES[TILE_INDEX];
    static constexpr WgmmaLayout LAYOUT = wgmma_layout(TILE, CODE);

    static constexpr int TOKENS = TILE.tokens;
    static constexpr int ROWS = TILE.rows;
    static constexpr int BLOCKS_PER_SM = TILE.blocks_per_sm;
    static constexpr int TILES = TOKENS / 8;
    static constexpr int CONSUMER_WARPGROUPS = ROWS / TILE_ROWS;
    static constexpr int CONSUMER_THREADS = 128 * CONSUMER_WARPGROUPS;
    static constexpr int BATCH = TILE.long_batch && CODE == CODE_INT4 ? 4 : 2; /* wgmma between waits */

    /* These as in WgmmaLayout. */
    static constexpr bool LARGE = LAYOUT.large;
    static constexpr int PRODUCER_THREADS = LAYOUT.producer_threads;
    static constexpr int THREADS = LAYOUT.threads;
    static constexpr int CLUSTER = LAYOUT.cluster;
    static constexpr int HALVES = LAYOUT.halves;
    static constexpr int X_BYTES = LAYOUT.x_bytes;
    static constexpr int PIECE_BYTES = LAYOUT.piece_bytes;
    static constexpr int STAGE_BYTES = LAYOUT.stage_bytes;
    static constexpr int STAGES = LAYOUT.stages;

    static constexpr int STAGE_COLS = 64 * HALVES;
    static constexpr int X_HALF_BYTES = X_BYTES / HALVES;
    static constexpr int STRIP_BYTES = L::STRIP_BYTES / 2 * HALVES; /* of one strip in a stage */
    static_assert(STAGES >= 2);
};

#if HOPPER_CODE
/* A cursor in the ring. A stage's full mbarrier ends a phase when its bytes have landed, and its empty
 * mbarrier when every consumer has used them. */
template <typename S> struct Ring {
    uint32_t base;
    int stage = 0;
    int parity = 0; /* of the lap */

    __device__ __forceinline__ uint32_t address() const { return base + stage * S::STAGE_BYTES; }
    __device__ __forceinline__ uint32_t full() const {
        return base + S::STAGES * S::STAGE_BYTES + stage * 16;
    }
    __device__ __forceinline__ uint32_t empty() const { return full() + 8; }
    __device__ __forceinline__ TileHeader *header() const {
        return (TileHeader *)__cvta_shared_to_generic(base + S::STAGES * (S::STAGE_BYTES + 16)) + stage;
    }
    /* Each consumer thread releases a stage to its own block, and each warp to the peer, which multicasts x
     * into it too. */
    DEVICE void release_if(bool wanted, uint32_t empty) {
        mbarrier_arrive_if(wanted, empty);
        if (S::CLUSTER == 2) mbarrier_arrive_at_peer_if(wanted && threadIdx.x % 32 == 0, empty);
    }
    __device__ __forceinline__ void advance() { advance_in_ring<S::STAGES>(stage, parity); }
    __device__ __forceinline__ void retreat() {
        if (--stage < 0) {
            stage = S::STAGES - 1;
            parity ^= 1;
        }
    }
};
#endif
