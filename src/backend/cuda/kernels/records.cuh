/* Where a record of the cache lies, and its values as FP8. */
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/cache.h"
#include "backend/cuda/kernels/decode.cuh"

DEVICE uint8_t *record_at(const CacheView &cache, int page, int kv_head, int place_in_page) {
    return cache.records +
           (page * cache.page_step + (kv_head * PAGE_TOKENS + place_in_page) * cache.record_values) *
               cache.value_bytes;
}

DEVICE uint16_t fp8_pair(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/* Eight codes as BF16. With its bits in a BF16's places, a code is 2^120 too small. */
DEVICE uint4 widen_fp8(uint2 codes) {
    auto pair = [](uint32_t word, int bytes) {
        uint32_t high = __byte_perm(word, 0, bytes), tiny = (high >> 4 & 0x07F007F0) | (high & 0x80008000);
        return as_bits(__hmul2(as_pair(tiny), as_pair(power_pair(120, 120))));
    };
    return {pair(codes.x, 0x1404), pair(codes.x, 0x3424), pair(codes.y, 0x1404), pair(codes.y, 0x3424)};
}
