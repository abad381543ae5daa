/* L2 takes a tile's results far slower than a warpgroup gives them. So BF16 results go to shared memory, and
 * a spare warp of the producer's warpgroup carries them on during the next tile. */
#pragma once

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/fp8.h"

struct __align__(16) ResultBuffer {
    uint4 chunks[FP8_WGMMA_TOKENS * 8]; /* a row is 8 chunks, or 4 with EPILOGUE_GLU */
    int first, count;                   /* as in TokenTile; no tokens end the warp */
    int row;                            /* the warpgroup's first of the matrix */
};

static_assert(sizeof(ResultBuffer) == FP8_RESULT_BUFFER_BYTES);

struct ResultRelay {
    static constexpr int THREADS = 128 + 32; /* the warpgroup and its spare warp */
    ResultBuffer &buffer;
    int written, carried; /* named barriers */

    __device__ __forceinline__ ResultRelay(uint8_t *buffers, int warpgroup)
        : buffer(((ResultBuffer *)buffers)[warpgroup]), written(1 + 2 * warpgroup),
          carried(2 + 2 * warpgroup) {}

    /* Rows of y must consist of whole chunks. */
    DEVICE bool serves(const Gemm &p) {
        return (p.epilogue == EPILOGUE_BF16 || p.epilogue == EPILOGUE_GLU) && p.n % STRIP_ROWS == 0 &&
               p.y_stride % 8 == 0 && (uintptr_t)p.y % 16 == 0;
    }

    DEVICE void arrive(int id) { asm volatile("barrier.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
    DEVICE void wait(int id) { asm volatile("barrier.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }

    /* The swizzle spreads a quad's four tokens over the banks. */
    template <int ROW_CHUNKS> __device__ __forceinline__ uint4 &chunk(int token, int index) const {
        return buffer.chunks[token * ROW_CHUNKS + (index ^ (token / 2 % 4 * ROW_CHUNKS / 4))];
    }

    /* The whole warpgroup calls it, in place of the epilogue. */
    template <int TILES>
    __device__ __forceinline__ void write(const Gemm &p, int first, int count, int strip,
                                          float (&acc)[TILES][4]) const {
        int lane = threadIdx.x % 32;
        int warp = strip % TILE_STRIPS;
        adjust_sums(p, min(strip * STRIP_ROWS + lane / 4 * 2, p.n - 2), acc);
        wait(carried);
        if (p.epilogue == EPILOGUE_GLU) {
            Bf16 *to = (Bf16 *)&chunk<4>(lane % 4 * 2, warp) + lane / 4;
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                to[(i / 2 * 8 + i % 2) * 32] = to_bf16(silu(acc[i / 2][i % 2]) * acc[i / 2][i % 2 + 2]);
        } else {
            uint32_t *to = (uint32_t *)&chunk<8>(lane % 4 * 2, 2 * warp + lane / 16) + lane / 4 % 4;
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                to[(i / 2 * 8 + i % 2) * 32] = to_bf16x2(acc[i / 2][i % 2], acc[i / 2][i % 2 + 2]);
        }
        announce(first, count, strip * STRIP_ROWS);
    }

    /* The whole warpgroup calls it after its last tile. */
    __device__ __forceinline__ void end() const {
        wait(carried);
        announce(0, 0, 0);
    }

    /* The spare warp's whole life. */
    template <int ROW_CHUNKS> __device__ __forceinline__ void carry(const Gemm &p) const {
        constexpr int TOKEN_STEP = 32 / ROW_CHUNKS;
        int index = threadIdx.x % ROW_CHUNKS;
        for (;;) {
            arrive(carried);
            wait(written);
            if (buffer.count == 0) return;
            int row = buffer.row + index * TILE_ROWS / ROW_CHUNKS;
            int count = row < p.n ? buffer.count : 0;
            Bf16 *y = (Bf16 *)p.y + (size_t)buffer.first * p.y_stride + row * ROW_CHUNKS / 8;
#pragma unroll 4
            for (int token = threadIdx.x % 32 / ROW_CHUNKS; token < count; token += TOKEN_STEP)
                __stcg((uint4 *)(y + token * p.y_stride), chunk<ROW_CHUNKS>(token, index));
            __syncwarp(); /* the lanes meet again before the barrier */
        }
    }

  private:
    __device__ __forceinline__ void announce(int first, int count, int row) const {
        if (threadIdx.x % 128 == 0) {
            buffer.first = first;
            buffer.count = count;
            buffer.row = row;
        }
        __syncwarp(); /* likewise */
        arrive(written);
    }
};
