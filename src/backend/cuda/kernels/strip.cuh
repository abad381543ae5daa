/* One warp's product of a strip of weights with up to 8 tokens that lie in shared memory. The warp has a ring
 * of its own, so it waits for no other, and it can fill the ring before the tokens exist. */
#pragma once

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/stage.cuh"

/* A slot holds one tile's part of the strip: its codes, then 32 bytes of scales and 16 of zero points for
 * each span. Wider groups are repeated on the way in. */
template <CodeType CODE, int RING_BYTES> struct RingSlots {
    using L = Layout<CODE>;
    static constexpr int ZEROS_AT = L::STRIP_BYTES + (L::SCALE_BYTES ? 32 * L::SPANS : 0);
    static constexpr int BYTES = ZEROS_AT + (L::INTEGER ? 16 * L::SPANS : 0), COUNT = RING_BYTES / BYTES;
};

/* If MANY, the stream goes on through the same columns of the following strips. */
template <int RING_BYTES, bool MANY = false> struct StripStream {
    uint8_t *ring;
    Packed weights;
    const uint8_t *codes, *extras;                    /* what this lane copies next; it may have no extras */
    int col_blocks, begin, count, copying, finishing; /* the last two are strips */
    int uncopied, uncopied_of_strip, at;
    bool copies_extras;

    /* For the tiles `first` to `end` - 1 of rows of `row_tiles`. */
    __device__ __forceinline__ void start(uint8_t *own_ring, const Packed &matrix, int row_tiles, int strip,
                                          int first, int end, int strips = 1) {
        ring = own_ring, weights = matrix, col_blocks = row_tiles, begin = first, count = end - first;
        copying = finishing = strip, uncopied = count * strips, at = 0;
        with_code(weights.code, [&](auto c) { fill<c.VALUE>(); });
    }

    /* The next strip's sums. `x` is the first tile's columns in the first of the staged rows, and `blank` is
     * 16 bytes of zeros. */
    template <int MOST_TOKENS>
    __device__ __forceinline__ void finish(const Bf16 *x, int stride, int tokens, const void *blank,
                                           float (&sum)[4]) {
        int lane = threadIdx.x % 32;
        with_code(weights.code, [&](auto c) {
            bool by_spans = Layout<c.VALUE>::INTEGER && (MOST_TOKENS <= 2 || tokens <= 2);
            uint32_t own =
                shared_address(x + min(lane % (by_spans ? 2 : 8), tokens - 1) * stride + lane / 8 * 8);
            if (by_spans)
                sum_by_spans<c.VALUE>(own, shared_address(blank), sum);
            else
                sum_weights<c.VALUE>(own, sum);
        });
    }

  private:
    template <CodeType CODE> __device__ __forceinline__ void aim() {
        using L = Layout<CODE>;
        int lane = threadIdx.x % 32, strip = copying % TILE_STRIPS, shift = weights.group_shift;
        const uint8_t *tile =
            weights.tiles + ((size_t)(copying / TILE_STRIPS) * col_blocks + begin) * weights.tile_bytes;
        bool scales = L::SCALE_BYTES && lane < 2 * L::SPANS;
        bool zeros = L::INTEGER && weights.has_zeros && !scales && lane < 3 * L::SPANS;
        int group = (scales ? lane / 2 : lane % L::SPANS) * L::SPAN_STEPS * 16 >> shift;
        int zeros_at = (TILE_COLS >> shift) * L::SCALE_BYTES + group * L::ZERO_BYTES + strip * 2 * L::BITS;
        codes = tile + strip * L::STRIP_BYTES + lane * 16;
        extras = tile + L::CODE_BYTES +
                 (scales ? group * L::SCALE_BYTES + strip * 32 + lane % 2 * 16 : zeros_at & ~15);
        copies_extras = scales || zeros, uncopied_of_strip = count, copying++;
    }

    template <CodeType CODE> __device__ __forceinline__ void fill() {
        using R = RingSlots<CODE, RING_BYTES>;
        aim<CODE>();
        uint32_t to = settled(shared_address(ring) + threadIdx.x % 32 * 16);
#pragma unroll 1
        for (int slot = 0; slot < R::COUNT; slot++) copy_next<CODE>(to + slot * R::BYTES);
    }

    template <CodeType CODE> __device__ __forceinline__ void copy_next(uint32_t to) {
        using L = Layout<CODE>;
        to = whole_address(to);
#pragma unroll
        for (int i = 0; i < L::STRIP_BYTES; i += 512)
            copy_async_if(uncopied > 0, to + i, codes + i, cache_policy(true));
        if (L::SCALE_BYTES)
            copy_async_if(uncopied > 0 && copies_extras, to + L::STRIP_BYTES, extras, cache_policy(true));
        commit_copies();
        codes += weights.tile_bytes, extras += weights.tile_bytes, uncopied--;
        if (MANY && --uncopied_of_strip == 0 && uncopied > 0) aim<CODE>();
    }

    /* Calls multiply(halves, scales) for each tile, with the lane's scales for COUNT spans from `span` on. */
    template <CodeType CODE, int COUNT, typename Multiply>
    __device__ __forceinline__ void drain(int span, Multiply multiply) {
        using L = Layout<CODE>;
        using R = RingSlots<CODE, RING_BYTES>;
        int lane = threadIdx.x % 32, zeros_skip = finishing++ * 2 * L::BITS % 16;
        int own_codes = settled(lane * 16), own_scales = settled(L::STRIP_BYTES + 32 * span + lane / 4 * 4);
        int own_zeros = settled(R::ZEROS_AT + 16 * span + zeros_skip + lane / 4 * L::BITS / 4);
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            const uint8_t *slot = ring + at;
            Codes<CODE> halves[2];
            Scales<CODE> scales[COUNT];
            await_copies<R::COUNT - 1>();
            __syncwarp();
#pragma unroll
            for (int half = 0; half < 2; half++)
                halves[half].load(slot + own_codes + half * L::STRIP_BYTES / 2);
#pragma unroll
            for (int s = 0; s < COUNT; s++)
                scales[s].load(slot + own_scales + 32 * s, slot + own_zeros + 16 * s, weights.has_zeros);
            __syncwarp();
            copy_next<CODE>(shared_address(slot) + own_codes);
            at = at == (R::COUNT - 1) * R::BYTES ? 0 : at + R::BYTES;
            multiply(halves, scales);
        }
    }

    DEVICE float two_to(int exponent) { return __uint_as_float((127 + exponent) << 23); }

    template <CodeType CODE> __device__ __forceinline__ void sum_weights(uint32_t x, float (&sum)[4]) {
        using L = Layout<CODE>;
        float chains[2][4] = {}; /* two hide the mma's latency */
        drain<CODE, L::SPANS>(0, [&](const Codes<CODE> *halves, const Scales<CODE> *scales) {
#pragma unroll
            for (int step = 0; step < 8; step += 2) {
                uint32_t a[4], b[4];
                load_matrices(b, x + 32 * step);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    halves[step / 4].decode(step % 4 + i, scales[(step + i) / L::SPAN_STEPS], a);
                    mma(chains[i], a, b[2 * i], b[2 * i + 1]);
                }
            }
            x += 2 * TILE_COLS;
        });
#pragma unroll
        for (int i = 0; i < 4; i++) sum[i] = (chains[0][i] + chains[1][i]) * two_to(-STAGED_SHIFT);
    }

    /* Two tokens leave six of an mma's columns free, so each of a tile's four spans gets two of its own.
     * Codes then go in undecoded, and a lane applies one span's scale and zero point to the sums: half the
     * instructions. */
    template <CodeType CODE>
    __device__ __forceinline__ void sum_by_spans(uint32_t x, uint32_t blank, float (&sum)[4]) {
        constexpr uint32_t ONES = power_pair(0, 0);
        int span_of_column = threadIdx.x % 8 / 2;
        float total[4] = {};
        drain<CODE, 1>(threadIdx.x % 4, [&](const Codes<CODE> *halves, const Scales<CODE> *scales) {
            float of_codes[2][4] = {}, of_ones[2][4] = {};
#pragma unroll
            for (int span = 0; span < 4; span++) {
                uint32_t b[4];
                load_matrices(b, span == span_of_column ? x + 64 * span : blank);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const Codes<CODE> &c = halves[span / 2];
                    int step = span % 2 * 2 + i;
                    mma(of_codes[i], {c.tiny(step, 0), c.tiny(step, 1), c.tiny(step, 2), c.tiny(step, 3)},
                        b[2 * i], b[2 * i + 1]);
                    mma(of_ones[i], {ONES, ONES, ONES, ONES}, b[2 * i], b[2 * i + 1]);
                }
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                total[i] += (of_codes[0][i] + of_codes[1][i] -
                             scales->tiny_zero(i / 2) * (of_ones[0][i % 2] + of_ones[1][i % 2])) *
                            (i < 2 ? low_half(scales->scale) : high_half(scales->scale));
            x += 2 * TILE_COLS;
        });
#pragma unroll
        for (int i = 0; i < 4; i++)
            sum[i] = warp_reduce<4>(total[i], Add()) * two_to(Layout<CODE>::unshrink(i / 2) - STAGED_SHIFT);
    }
};

/* For StripStream::finish; a barrier must come between. */
DEVICE const void *make_blank() {
    __shared__ uint4 blank;
    if (threadIdx.x == 0) blank = {};
    return &blank;
}
