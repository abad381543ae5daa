/* Where a record of the KV cache lies, and its values as FP8. */
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/attention/kv_cache.h"
#include "backend/cuda/kernels/weights/dequantize.cuh"

DEVICE uint8_t *record_at(const CacheView &cache, int page, int kv_head, int offset_in_page) {
    return cache.records +
           (page * cache.page_step + (kv_head * KV_PAGE_TOKENS + offset_in_page) * cache.record_values) *
               cache.value_bytes;
}

DEVICE uint16_t to_fp8x2(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/* Eight E4M3 codes as BF16. With its bits moved to a BF16's, a code is 2^120 too small. */
DEVICE uint4 fp8_to_bf16(uint2 codes) {
    auto pair = [](uint32_t word, int bytes) {
        uint32_t high = __byte_perm(word, 0, bytes); /* a code in the high byte of each half */
        uint32_t raw = ((high >> 4) & 0x07F007F0) | (high & 0x80008000);
        return as_bits(__hmul2(as_bf16x2(raw), as_bf16x2(pow2_bf16x2(120, 120))));
    };
    return {pair(codes.x, 0x1404), pair(codes.x, 0x3424), pair(codes.y, 0x1404), pair(codes.y, 0x3424)};
}
