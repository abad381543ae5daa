/* From a warp's accumulators to y, for every GEMM and GEMV kernel. acc[i] is an mma's result for the tokens
 * from 8i on, so a lane has two neighbouring rows of the matrix for two tokens of each eight. */
#pragma once

#include "backend/cuda/kernels/gemm/work.cuh"

/* Calls write(y, a, b) with a lane's results for its two rows of the matrix, token by token. */
template <typename T, int TILES, typename Write>
DEVICE void for_each_token(const Gemm &p, const TokenTile &tokens, int col, const float (&acc)[TILES][4],
                           Write write) {
    int first = threadIdx.x % 4 * 2;
    int left = tokens.count - first;
    T *y = (T *)p.y + (size_t)(tokens.first + first) * p.y_stride + tokens.y_offset + col;
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
        if (i / 2 * 8 + i % 2 < left) write(y, acc[i / 2][i % 2], acc[i / 2][i % 2 + 2]);
        y += i % 2 ? 7 * p.y_stride : p.y_stride;
        /* Otherwise all the offsets are worked out ahead of the main loop, and push its values out of
         * registers. */
        asm volatile("" : "+l"(y));
    }
}

/* The residual add of two values. Each has one writer, so the order of the additions is fixed. Unlike a load,
 * they wait for nothing. */
DEVICE void red_add(float *y, float a, float b) {
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(y), "f"(a), "f"(b) : "memory");
#else
    atomicAdd(y, a);
    atomicAdd(y + 1, b);
#endif
}

/* Applies the scale, the bias and the limit. `row` is the lane's first, and is below p.n. */
template <int TILES> DEVICE void adjust_sums(const Gemm &p, int row, float (&acc)[TILES][4]) {
    if (p.bias || p.scale != 1) {
        float2 bias = p.bias ? *(const float2 *)(p.bias + row) : float2{};
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++)
            acc[i / 4][i % 4] = acc[i / 4][i % 4] * p.scale + (i % 4 < 2 ? bias.x : bias.y);
    }
    if (p.limit > 0) { /* a gate has no lower bound */
        float2 least = {p.epilogue == EPILOGUE_GATED ? -p.limit : -INFINITY,
                        p.epilogue == EPILOGUE_BF16 ? -INFINITY : -p.limit};
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++)
            acc[i / 4][i % 4] = fminf(fmaxf(acc[i / 4][i % 4], i % 4 < 2 ? least.x : least.y), p.limit);
    }
}

/* Applies the scale, the bias, the limit and p.epilogue to one strip's accumulators, and writes them. */
template <int TILES>
DEVICE void epilogue(const Gemm &p, const TokenTile &tokens, int strip, float (&acc)[TILES][4]) {
    int row = strip * STRIP_ROWS + threadIdx.x % 32 / 4 * 2;
    if (row >= p.n) return;
    adjust_sums(p, row, acc);

    /* Under each store's condition, one token's silu could not start before the last had ended. */
    constexpr bool ACTIVATES_FIRST = TILES >= 8;
    if (ACTIVATES_FIRST && p.epilogue == EPILOGUE_GLU) {
#pragma unroll
        for (int i = 0; i < 2 * TILES; i++)
            acc[i / 2][i % 2] = silu(acc[i / 2][i % 2]) * acc[i / 2][i % 2 + 2];
        for_each_token<Bf16>(p, tokens, row / 2, acc, [](Bf16 *y, float a, float) { __stcg(y, to_bf16(a)); });
    } else if (p.epilogue == EPILOGUE_BF16)
        for_each_token<Bf16>(p, tokens, row, acc,
                             [](Bf16 *y, float a, float b) { __stcg((uint32_t *)y, to_bf16x2(a, b)); });
    else if (p.epilogue == EPILOGUE_ADD)
        for_each_token<float>(p, tokens, row, acc, [](float *y, float a, float b) { red_add(y, a, b); });
    else if (!ACTIVATES_FIRST && p.epilogue == EPILOGUE_GLU)
        for_each_token<Bf16>(p, tokens, row / 2, acc,
                             [](Bf16 *y, float gate, float up) { __stcg(y, to_bf16(silu(gate) * up)); });
    else if (p.epilogue == EPILOGUE_F32)
        for_each_token<float>(p, tokens, row, acc, [](float *y, float a, float b) {
            __stcg((float2 *)y, {a, b});
        });
    else /* EPILOGUE_GATED */
        for_each_token<Bf16>(p, tokens, row, acc, [](Bf16 *y, float a, float b) {
            uint32_t gate = __ldcg((uint32_t *)y);
            __stcg((uint32_t *)y, to_bf16x2(silu(low_half(gate)) * a, silu(high_half(gate)) * b));
        });
}
