/* From the projections' results to a head's q, k, v, decay and beta. */
#pragma once

#include "backend/cuda/kernels/delta/head.cuh"

/* In shared memory. */
struct __align__(16) Convolution {
    float weights[DELTA_PARTS][DELTA_TAPS][DELTA_DIM];
    History history;
    float decay_biases[DELTA_DIM]; /* only the first, without channel decays */
    float decay_rate;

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
        } else {
            static_assert(32 * (DELTA_WARPS - DELTA_TAPS) == DELTA_DIM);
            int i = threadIdx.x % DELTA_DIM;
            int decays = head.p.shape.channel_decays ? head.p.shape.key_dim : 1;
            decay_biases[i] = i < decays ? layer.decay_bias[blockIdx.x * decays + i] : 0;
            if (i == 0) decay_rate = layer.decay_rate[blockIdx.x];
        }
        __syncthreads(); /* all of it is written */
    }
};

/* A warp's rows, after those that the convolution looks back on. Lane i has the logits of row i, but with
 * channel decays each lane has four of every row's. */
template <int ROWS, bool CHANNEL_DECAYS> struct RowInputs {
    uint2 channels[HISTORY_ROWS + ROWS][DELTA_PARTS];
    float decay_logit, beta_logit;
    float4 channel_logits[ROWS];

    __device__ __forceinline__ void load(const HeadBlock &head, const Convolution &conv, int first) {
        head.load_channels(conv.history, first - HISTORY_ROWS, channels);
        auto logits = [&](int i) {
            return head.logits + (size_t)min(first + i, head.run.rows - 1) * head.logit_stride;
        };
        const float *own = logits(min(head.lane, ROWS - 1)) + blockIdx.x;
        beta_logit = __ldcg(own + delta_shape_decays(head.p.shape));
        if constexpr (CHANNEL_DECAYS) {
#pragma unroll
            for (int i = 0; i < ROWS; i++)
                channel_logits[i] = head.has_channels(DELTA_K)
                                        ? __ldcg((const float4 *)(logits(i) + head.channel(DELTA_Q)))
                                        : float4{};
        } else {
            decay_logit = __ldcg(own);
        }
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
        float x = decay_logit + conv.decay_biases[0];
        float softplus = fmaxf(x, 0) + log1pf(__expf(-fabsf(x)));
        return fmaxf(-conv.decay_rate * softplus, LEAST_LOG_DECAY) * (float)M_LOG2E;
    }

    __device__ __forceinline__ float4 log2_channel_decays(const HeadBlock &head, const Convolution &conv,
                                                          int row) const {
        float4 x = channel_logits[row];
        float4 bias = ((const float4 *)conv.decay_biases)[head.lane];
        float bound = head.p.shape.decay_bound * (float)M_LOG2E;
        auto bounded = [&](float logit) { return bound * sigmoid(conv.decay_rate * logit); };
        return {bounded(x.x + bias.x), bounded(x.y + bias.y), bounded(x.z + bias.z), bounded(x.w + bias.w)};
    }
};
