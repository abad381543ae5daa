/* Where a record of the KV cache lies, and its values as 8-bit codes. */
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/attention/kv_cache.h"
#include "backend/cuda/kernels/weights/dequantize.cuh"

DEVICE uint8_t *record_at(const CacheView &cache, int page, int kv_head, int offset_in_page) {
    return cache.records +
           (page * cache.page_step + (kv_head * KV_PAGE_TOKENS + offset_in_page) * cache.record_values) *
               cache.value_bytes;
}

/* In an INT8 cache. The scale of the record's first part is the low half. */
DEVICE uint32_t *scales_at(const CacheView &cache, int page, int kv_head, int offset_in_page) {
    return (uint32_t *)(cache.records + page * cache.page_step + cache.scales_at) + kv_head * KV_PAGE_TOKENS +
           offset_in_page;
}

/* Unless `valid`, they become zeros. So do the values then, whatever their codes are. */
DEVICE void copy_scales(uint32_t to, const uint32_t *from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(valid ? 4 : 0)
                 : "memory");
}

/* One part's scales of two records, in one word. */
DEVICE uint32_t scale_pair(uint32_t low_record, uint32_t high_record, bool second_part) {
    return __byte_perm(low_record, high_record, second_part ? 0x7632 : 0x5410);
}

DEVICE uint16_t to_fp8x2(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

/* Turns two of a word's four codes into BF16 values that are 2^SHIFT too small, which is cheapest. The
 * results are finite for any codes. */
template <CacheType TYPE> struct Widener;

/* With its bits moved to a BF16's, an E4M3 code only has the wrong exponent bias. */
template <> struct Widener<CACHE_FP8> {
    static constexpr int SHIFT = 120;

    __device__ __forceinline__ explicit Widener(uint32_t) {}

    template <int LOW, int HIGH> __device__ __forceinline__ uint32_t pair(uint32_t word) const {
        uint32_t extended; /* each code's sign fills the byte above it */
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "n"(0x8080 + 0x11 * LOW + 0x1100 * HIGH));
        return (extended << 4) & 0x87F087F0;
    }
};

/* Read as a BF16, a byte is its integer times 2^-133. One multiply-add removes the zero point and scales. */
template <> struct Widener<CACHE_INT8> {
    static constexpr int SHIFT = 24; /* leaves room for scales up to 2^18 */
    Bf16x2 multiplier, offset;

    /* `scales` are those of the pair's two values. */
    __device__ __forceinline__ explicit Widener(uint32_t scales)
        : multiplier(__hmul2(as_bf16x2(scales), as_bf16x2(pow2_bf16x2(133 - SHIFT, 133 - SHIFT)))),
          offset(__hmul2(as_bf16x2(scales), as_bf16x2(0x80008000 | pow2_bf16x2(7 - SHIFT, 7 - SHIFT)))) {
        static_assert(INT8_CACHE_ZERO == 1 << 7);
    }

    template <int LOW, int HIGH> __device__ __forceinline__ uint32_t pair(uint32_t word) const {
        return as_bits(
            __hfma2(as_bf16x2(__byte_perm(word, 0, 0x4040 + LOW + 0x100 * HIGH)), multiplier, offset));
    }
};

/* Eight codes as their true values. */
template <CacheType TYPE> DEVICE uint4 widen(const Widener<TYPE> &widener, uint2 codes) {
    constexpr int SHIFT = Widener<TYPE>::SHIFT;
    auto restore = [](uint32_t pair) {
        return as_bits(__hmul2(as_bf16x2(pair), as_bf16x2(pow2_bf16x2(SHIFT, SHIFT))));
    };
    return {restore(widener.template pair<0, 1>(codes.x)), restore(widener.template pair<2, 3>(codes.x)),
            restore(widener.template pair<0, 1>(codes.y)), restore(widener.template pair<2, 3>(codes.y))};
}

/* Calls f with a value whose ::value is the type of an 8-bit cache, as a constant. */
#pragma nv_exec_check_disable
template <typename F>
static __host__ __device__ __forceinline__ void with_code_type(const CacheView &cache, F f) {
    if (cache.scales_at) return f(std::integral_constant<CacheType, CACHE_INT8>());
    return f(std::integral_constant<CacheType, CACHE_FP8>());
}
