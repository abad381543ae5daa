/* From the projections' results to a head's q, k, v, decay and beta. */
#pragma once

#include "backend/cuda/kernels/delta/head.cuh"

/* In shared memory. */
struct __align__(16) Convolution {
    float weights[DELTA_PARTS][DELTA_TAPS][DELTA_DIM];
    History history;
    float decay_rate, decay_bias;

    /* The whole block calls it. It may come before the PDL wait. */
    __device__ __forceinline__ void load(const HeadBlock &head) {
        DeltaWeights layer = head.p.weights[head.layer];
        head.load_history(history);
        if (head.warp < DELTA_TAPS) {
            const float *tap = layer.conv + head.warp * delta_shape_channels(head.p.shape);
#pragma unroll
            for (int part = 0; part < DELTA_PARTS; part++)
                ((float4 *)weights[part][head.warp])[head.lane] =
                    head.has_channels(part) ? *(const float4 *)(tap + head.channel(part)) : float4{};
        } else if (threadIdx.x == blockDim.x - 1) {
            decay_rate = layer.decay_rate[blockIdx.x];
            decay_bias = layer.decay_bias[blockIdx.x];
        }
        __syncthreads(); /* all of it is written */
    }
};

/* A warp's rows, after those that the convolution looks back on. Lane i has the logits of row i. */
template <int ROWS> struct RowInputs {
    uint2 channels[HISTORY_ROWS + ROWS][DELTA_PARTS];
    float decay_logit, beta_logit;

    __device__ __forceinline__ void load(const HeadBlock &head, const Convolution &conv, int first) {
        head.load_channels(conv.history, first - HISTORY_ROWS, channels);
        int heads = head.p.shape.value_heads;
        int row = min(first + min(head.lane, ROWS - 1), head.run.rows - 1);
        const float *logits = head.logits + (size_t)row * 2 * heads + blockIdx.x;
        decay_logit = __ldcg(logits);
        beta_logit = __ldcg(logits + heads);
    }

    /* The lane's channels of a row's q, k or v. The whole warp calls it. */
    __device__ __forceinline__ float4 activate(const HeadBlock &head, const Convolution &conv, int row,
                                               int part) const {
        constexpr float UNIT_EPS = 1e-6F;
        float4 sum = {};
#pragma unroll
        for (int tap = 0; tap < DELTA_TAPS; tap++) {
            float4 weight = ((const float4 *)conv.weights[part][tap])[head.lane];
            float4 x = to_floats(channels[row + tap][part]);
            sum = {fmaf(weight.x, x.x, sum.x), fmaf(weight.y, x.y, sum.y), fmaf(weight.z, x.z, sum.z),
                   fmaf(weight.w, x.w, sum.w)};
        }
        float4 x = {silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)};
        if (part == DELTA_V) return x;
        float length = part == DELTA_Q ? rsqrtf((float)head.p.shape.key_dim) : 1;
        return scaled(x, length * rsqrtf(warp_sum_of_squares(x) + UNIT_EPS));
    }

    /* The least is as good as no memory, and sums of such keep their precision. */
    __device__ __forceinline__ float log2_decay(const Convolution &conv) const {
        constexpr float LEAST_LOG_DECAY = -60;
        float x = decay_logit + conv.decay_bias;
        float softplus = fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
        return fmaxf(-conv.decay_rate * softplus, LEAST_LOG_DECAY) * (float)M_LOG2E;
    }
};
