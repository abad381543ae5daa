/* One warp's GEMV of a strip of weights with up to 8 tokens that lie in shared memory. The warp has a ring
 * of its own, so it waits for no other, and it can fill the ring before the tokens exist. */
#pragma once

#include "backend/cuda/kernels/gemm/stage.cuh"
#include "backend/cuda/kernels/weights/dequantize.cuh"

/* A stage of the ring holds one tile's part of the strip: its codes, then 32 bytes of scales and 16 of zero
 * points for each span. Wider groups are repeated on the way in. */
template <CodeType CODE, int RING_BYTES> struct RingStage {
    using L = Layout<CODE>;
    static constexpr int ZEROS_AT = L::STRIP_BYTES + (L::SCALE_BYTES ? 32 * L::SPANS : 0);
    static constexpr int BYTES = ZEROS_AT + (L::INTEGER ? 16 * L::SPANS : 0);
    static constexpr int COUNT = RING_BYTES / BYTES;
};

/* If MANY, the stream goes on through the same columns of the following strips. */
template <int RING_BYTES, bool MANY = false> struct StripStream {
    uint8_t *ring;
    TiledMatrix weights;
    const uint8_t *codes, *params;   /* what this lane copies next */
    int col_blocks;                  /* of the matrix */
    int begin, count;                /* the warp's column blocks */
    int copy_strip, read_strip;      /* the next strips to be copied, and to be multiplied */
    int uncopied, uncopied_of_strip; /* in tiles */
    int read_at;                     /* the next stage's offset in the ring */
    bool copies_params;

    /* Fills the ring, for the tiles `first` to `end` - 1 of rows of `row_tiles`. It reads only weights. */
    __device__ __forceinline__ void start(uint8_t *own_ring, const TiledMatrix &matrix, int row_tiles,
                                          int strip, int first, int end, int strips = 1) {
        ring = own_ring;
        weights = matrix;
        col_blocks = row_tiles;
        begin = first;
        count = end - first;
        read_strip = strip;
        copy_strip = strip;
        uncopied = count * strips;
        read_at = 0;
        with_code(weights.code, [&](auto c) { fill<c.VALUE>(); });
    }

    /* Multiplies the next strip. `x` is the first tile's columns in the first of the staged rows, and
     * `zero_row` is from make_zeros. */
    template <int MAX_TOKENS>
    __device__ __forceinline__ void multiply_next(const Bf16 *x, int stride, int tokens, const void *zero_row,
                                                  float (&acc)[4]) {
        int lane = threadIdx.x % 32;
        with_code(weights.code, [&](auto c) {
            bool by_spans = Layout<c.VALUE>::INTEGER && (MAX_TOKENS <= 2 || tokens <= 2);
            uint32_t own =
                shared_address(x + min(lane % (by_spans ? 2 : 8), tokens - 1) * stride + lane / 8 * 8);
            if (by_spans)
                multiply_by_spans<c.VALUE>(own, shared_address(zero_row), acc);
            else
                multiply_dequantized<c.VALUE>(own, acc);
        });
    }

  private:
    /* Points `codes` and `params` at a strip's first tile. Two lanes copy each span's scales, and the next
     * lanes one span's zero points each. */
    template <CodeType CODE> __device__ __forceinline__ void seek_next_strip() {
        using L = Layout<CODE>;
        int lane = threadIdx.x % 32;
        int strip = copy_strip % TILE_STRIPS;
        int shift = weights.group_shift;
        const uint8_t *tile =
            weights.tiles + ((size_t)(copy_strip / TILE_STRIPS) * col_blocks + begin) * weights.tile_bytes;
        bool copies_scales = L::SCALE_BYTES && lane < 2 * L::SPANS;
        bool copies_zeros = L::INTEGER && weights.has_zeros && !copies_scales && lane < 3 * L::SPANS;
        int span = copies_scales ? lane / 2 : lane % L::SPANS;
        int group = (span * L::SPAN_STEPS * 16) >> shift;
        int zeros_at = (TILE_COLS >> shift) * L::SCALE_BYTES + group * L::ZERO_BYTES + strip * 2 * L::BITS;
        codes = tile + strip * L::STRIP_BYTES + lane * 16;
        params = tile + L::CODE_BYTES +
                 (copies_scales ? group * L::SCALE_BYTES + strip * 32 + lane % 2 * 16 : (zeros_at & ~15));
        copies_params = copies_scales || copies_zeros;
        uncopied_of_strip = count;
        copy_strip++;
    }

    template <CodeType CODE> __device__ __forceinline__ void fill() {
        using R = RingStage<CODE, RING_BYTES>;
        seek_next_strip<CODE>();
        uint32_t to = keep_in_register(shared_address(ring) + threadIdx.x % 32 * 16);
#pragma unroll 1
        for (int stage = 0; stage < R::COUNT; stage++) copy_next<CODE>(to + stage * R::BYTES);
    }

    /* Commits a group even past the last tile, so that cp_async_wait's count stays right. */
    template <CodeType CODE> __device__ __forceinline__ void copy_next(uint32_t to) {
        using L = Layout<CODE>;
        to = per_thread_address(to);
#pragma unroll
        for (int i = 0; i < L::STRIP_BYTES; i += 512)
            cp_async_if(uncopied > 0, to + i, codes + i, cache_policy(true));
        if (L::SCALE_BYTES)
            cp_async_if(uncopied > 0 && copies_params, to + L::STRIP_BYTES, params, cache_policy(true));
        cp_async_commit();
        codes += weights.tile_bytes;
        params += weights.tile_bytes;
        uncopied--;
        if (MANY && --uncopied_of_strip == 0 && uncopied > 0) seek_next_strip<CODE>();
    }

    /* Calls multiply(halves, scales) for each tile, with the lane's scales for COUNT spans from `span` on. */
    template <CodeType CODE, int COUNT, typename Multiply>
    __device__ __forceinline__ void main_loop(int span, Multiply multiply) {
        using L = Layout<CODE>;
        using R = RingStage<CODE, RING_BYTES>;
        int lane = threadIdx.x % 32;
        int zeros_skip = read_strip * 2 * L::BITS % 16; /* to the strip's own, in the 16 bytes copied */
        read_strip++;
        int own_codes = keep_in_register(lane * 16);
        int own_scales = keep_in_register(L::STRIP_BYTES + 32 * span + lane / 4 * 4);
        int own_zeros = keep_in_register(R::ZEROS_AT + 16 * span + zeros_skip + lane / 4 * L::BITS / 4);
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            const uint8_t *stage = ring + read_at;
            Codes<CODE> halves[2];
            Scales<CODE> scales[COUNT];
            cp_async_wait<R::COUNT - 1>();
            __syncwarp(); /* the other lanes' copies have landed too */
#pragma unroll
            for (int half = 0; half < 2; half++)
                halves[half].load(stage + own_codes + half * L::STRIP_BYTES / 2);
#pragma unroll
            for (int s = 0; s < COUNT; s++)
                scales[s].load(stage + own_scales + 32 * s, stage + own_zeros + 16 * s, weights.has_zeros);
            __syncwarp(); /* the stage is in registers, so it can be refilled */
            copy_next<CODE>(shared_address(stage) + own_codes);
            read_at = read_at == (R::COUNT - 1) * R::BYTES ? 0 : read_at + R::BYTES;
            multiply(halves, scales);
        }
    }

    DEVICE float pow2(int exponent) { return __uint_as_float((127 + exponent) << 23); }

    /* The general case: the weights are dequantized, and each token has one of the mma's columns. */
    template <CodeType CODE>
    __device__ __forceinline__ void multiply_dequantized(uint32_t x, float (&acc)[4]) {
        using L = Layout<CODE>;
        float chains[2][4] = {}; /* two hide the mma's latency */
        main_loop<CODE, L::SPANS>(0, [&](const Codes<CODE> *halves, const Scales<CODE> *scales) {
#pragma unroll
            for (int step = 0; step < 8; step += 2) {
                uint32_t a[4], b[4];
                ldmatrix(b, x + 32 * step);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    halves[step / 4].dequantize(step % 4 + i, scales[(step + i) / L::SPAN_STEPS], a);
                    mma(chains[i], a, b[2 * i], b[2 * i + 1]);
                }
            }
            x += 2 * TILE_COLS;
        });
#pragma unroll
        for (int i = 0; i < 4; i++) acc[i] = (chains[0][i] + chains[1][i]) * pow2(-STAGED_SHIFT);
    }

    /* Two tokens leave six of an mma's columns free, so each of a tile's four spans gets two of its own.
     * Raw codes then go in, and a lane applies one span's scale and zero point to the results: half the
     * instructions. An mma with ones gives the sums of x that the zero points need. */
    template <CodeType CODE>
    __device__ __forceinline__ void multiply_by_spans(uint32_t x, uint32_t zero_row, float (&acc)[4]) {
        constexpr uint32_t ONES = pow2_bf16x2(0, 0);
        int span_of_column = threadIdx.x % 8 / 2;
        float total[4] = {};
        main_loop<CODE, 1>(threadIdx.x % 4, [&](const Codes<CODE> *halves, const Scales<CODE> *scales) {
            float code_sums[2][4] = {};
            float x_sums[2][4] = {};
#pragma unroll
            for (int span = 0; span < 4; span++) {
                uint32_t b[4];
                ldmatrix(b, span == span_of_column ? x + 64 * span : zero_row);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const Codes<CODE> &c = halves[span / 2];
                    int step = span % 2 * 2 + i;
                    mma(code_sums[i], {c.raw(step, 0), c.raw(step, 1), c.raw(step, 2), c.raw(step, 3)},
                        b[2 * i], b[2 * i + 1]);
                    mma(x_sums[i], {ONES, ONES, ONES, ONES}, b[2 * i], b[2 * i + 1]);
                }
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                total[i] += (code_sums[0][i] + code_sums[1][i] -
                             scales->raw_zero(i / 2) * (x_sums[0][i % 2] + x_sums[1][i % 2])) *
                            (i < 2 ? low_half(scales->scale) : high_half(scales->scale));
            x += 2 * TILE_COLS;
        });

        /* Add up the four spans, and undo the powers of two. */
#pragma unroll
        for (int i = 0; i < 4; i++)
            acc[i] =
                warp_reduce<4>(total[i], Add()) * pow2(Layout<CODE>::restore_exponent(i / 2) - STAGED_SHIFT);
    }
};

/* 16 bytes of zeros for StripStream::multiply_next. A block barrier must come between. */
DEVICE const void *make_zeros() {
    __shared__ uint4 zeros;
    if (threadIdx.x == 0) zeros = {};
    return &zeros;
}
