/* What the kernels share that widen an 8-bit cache's codes in registers, into A operands. ldmatrix moves a
 * pair of codes as one element, so a lane gets other dimensions than it would of BF16 values. The queries and
 * the results are arranged to match. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/paged_work.cuh"

/* 16 positions by 16 dimensions, from two of ldmatrix's matrices. Lane t of a quad has four dimensions
 * from 4t on. The wideners are those of its two positions. */
template <CacheType TYPE>
DEVICE void widen_keys(const Widener<TYPE> (&wideners)[2], const uint32_t *codes, uint32_t (&a)[4]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        a[half] = wideners[half].template pair<0, 1>(codes[half]);
        a[half + 2] = wideners[half].template pair<2, 3>(codes[half]);
    }
}

/* The transpose, from ldmatrix_trans. Rows g and g + 8 are the dimensions 2g and 2g + 1. Each widener is for
 * a pair of positions. */
template <CacheType TYPE>
DEVICE void widen_values(const Widener<TYPE> (&wideners)[2], const uint32_t *codes, uint32_t (&a)[4]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        a[2 * half] = wideners[half].template pair<0, 2>(codes[half]);
        a[2 * half + 1] = wideners[half].template pair<1, 3>(codes[half]);
    }
}

/* Query i of the lane's own, in the tile. */
DEVICE int own_query(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

/* Widened codes are too small. The other operand of each product makes up for half of that exponent, which
 * keeps both it and the sums far inside FP32's range. The rest is applied to the sums. */
template <CacheType TYPE_> struct CodeFactors {
    static constexpr CacheType TYPE = TYPE_;
    static constexpr int HALF_SHIFT = Widener<TYPE>::SHIFT / 2;
    static constexpr float HALF_FACTOR = (float)(1ULL << HALF_SHIFT);

    /* Two of a query's values. */
    DEVICE uint32_t enlarge(uint32_t pair) {
        return as_bits(__hmul2(as_bf16x2(pair), as_bf16x2(pow2_bf16x2(HALF_SHIFT, HALF_SHIFT))));
    }

    /* For own_query(i), whose `sum` is as enlarged as its probabilities. `acc` starts at `first_dim`. */
    template <int VALUE_TILES, int QUERY_TILES>
    DEVICE void write_values(const QueryResult &result, float sum, int first_dim, int i,
                             const float (&acc)[VALUE_TILES][QUERY_TILES][4]) {
        Bf16 *values = result.values;
        float factor = sum > 0 ? rcp_approx(sum / HALF_FACTOR) * HALF_FACTOR : 0;
#pragma unroll
        for (int tile = 0; tile < VALUE_TILES; tile++) {
            const float(&own)[4] = acc[tile][i / 2];
            uint32_t pair = to_bf16x2(own[i % 2] * factor, own[i % 2 + 2] * factor);
            if (values) __stcg((uint32_t *)(values + first_dim + 16 * tile) + threadIdx.x % 32 / 4, pair);
        }
    }
};
