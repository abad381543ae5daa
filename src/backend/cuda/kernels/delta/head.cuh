/* What the delta rule's kernels share: a block's value head and run, and where their state and results lie.
 * In a row of inputs or outputs, a lane has four of the head's channels. */
#pragma once

#include "backend/cuda/kernels/delta/snapshot.cuh"

constexpr int STATE_TILES = DELTA_DIM / 8;
constexpr int HISTORY_ROWS = DELTA_TAPS - 1;

/* A lane's part of the state's transpose. A warp has 16 value dimensions. With g = lane / 4 and t = lane % 4,
 * the lane has their g and g + 8, and in tile i the key dimensions 8i + 2t and the next. */
using StateTiles = float[STATE_TILES][4];

/* In shared memory. A row of outputs is padded, so that the accumulators' layout meets every bank once. */
using History = Bf16[HISTORY_ROWS][DELTA_PARTS][DELTA_DIM];
using OutputRow = float[DELTA_DIM + 4];

DEVICE float4 to_floats(uint2 pairs) {
    return {low_half(pairs.x), high_half(pairs.x), low_half(pairs.y), high_half(pairs.y)};
}

DEVICE uint2 to_pairs(float4 x) { return {to_bf16x2(x.x, x.y), to_bf16x2(x.z, x.w)}; }

DEVICE float4 scaled(float4 x, float factor) {
    return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

DEVICE float4 scaled(float4 x, float4 factors) {
    return {x.x * factors.x, x.y * factors.y, x.z * factors.z, x.w * factors.w};
}

DEVICE float4 exp2_approx(float4 x) {
    return {exp2_approx(x.x), exp2_approx(x.y), exp2_approx(x.z), exp2_approx(x.w)};
}

DEVICE float warp_sum_of_squares(float4 x) {
    return warp_reduce(fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, x.w * x.w))), Add());
}

/* blockIdx.x is the value head. */
struct HeadBlock {
    const DeltaRule &p;
    DeltaRun run;
    int position; /* of the run's first row */
    int layer, warp, lane;
    int query_channel, value_channel; /* the head's first, in a row of inputs */
    const Bf16 *qkv;                  /* these two start at the run's first row */
    float *logits;
    int qkv_stride, logit_stride;

    __device__ __forceinline__ HeadBlock(const DeltaRule &rule, int run_index)
        : p(rule), run(rule.runs[run_index]), position(rule.rows[run.row].position),
          layer(rule.first_layer + blockIdx.z), warp(warp_uniform(threadIdx.x / 32)), lane(threadIdx.x % 32),
          qkv_stride(rule.qkv_stride), logit_stride(delta_shape_logit_stride(rule.shape)) {
        const DeltaShape &shape = p.shape;
        query_channel = warp_uniform(blockIdx.x / (shape.value_heads / shape.key_heads) * shape.key_dim);
        value_channel = 2 * shape.key_heads * shape.key_dim + blockIdx.x * shape.value_dim;
        qkv = p.qkv + (size_t)run.row * qkv_stride;
        logits = p.logits + (size_t)run.row * logit_stride;
    }

    /* The value heads of a key head have the same q and k, so only the first writes them. */
    __device__ __forceinline__ bool writes(int part) const {
        return part == DELTA_V || blockIdx.x % (p.shape.value_heads / p.shape.key_heads) == 0;
    }

    __device__ __forceinline__ int width(int part) const {
        return part == DELTA_V ? p.shape.value_dim : p.shape.key_dim;
    }

    __device__ __forceinline__ int first_channel(int part) const {
        return part == DELTA_V ? value_channel : query_channel + part * p.shape.key_heads * p.shape.key_dim;
    }

    __device__ __forceinline__ bool has_channels(int part) const { return 4 * lane < width(part); }
    __device__ __forceinline__ int channel(int part) const { return first_channel(part) + 4 * lane; }

    /* The lane's four of a row. */
    __device__ __forceinline__ uint2 load_gates(int row) const {
        const Bf16 *gates = qkv + (size_t)row * qkv_stride + p.gate_at + blockIdx.x * p.shape.value_dim;
        return has_channels(DELTA_V) ? __ldcg((const uint2 *)gates + lane) : uint2{};
    }

    /* After how many of the run's rows a snapshot is due, if that is from 1 to their number. */
    __device__ __forceinline__ int snapshot_rows() const {
        return run.defers ? 0 : run.snapshot_position - position;
    }

    /* Byte `offset` of the head's state, in the run's slot or in its snapshot. */
    template <bool SNAPSHOT> __device__ __forceinline__ uint8_t *state_address(uint32_t offset) const {
        uint32_t head = (layer * p.shape.value_heads + blockIdx.x) * (uint32_t)sizeof(DeltaHeadState);
        if (SNAPSHOT) return snapshot_address(p.states, run.snapshot_pages, head + offset);
        return p.states.slots + (size_t)run.slot * p.states.slot_bytes + head + offset;
    }

    template <bool SNAPSHOT> __device__ __forceinline__ float4 *state_tile(int i) const {
        uint32_t first = (warp * STATE_TILES * 32 + lane) * sizeof(float4);
        return SNAPSHOT ? (float4 *)state_address<true>(first + i * 32 * sizeof(float4))
                        : (float4 *)state_address<false>(first) + i * 32;
    }

    /* These loads do not wait for the position, although a run at 0 starts from zeros. */
    __device__ __forceinline__ void load_matrix(StateTiles &state) const {
#pragma unroll
        for (int i = 0; i < STATE_TILES; i++) {
            float4 tile = __ldcg(state_tile<false>(i));
            state[i][0] = position ? tile.x : 0;
            state[i][1] = position ? tile.y : 0;
            state[i][2] = position ? tile.z : 0;
            state[i][3] = position ? tile.w : 0;
        }
    }

    /* A barrier must follow. */
    __device__ __forceinline__ void load_history(History &history) const {
        if (threadIdx.x >= sizeof history / sizeof(uint4)) return;
        uint4 past =
            __ldcg((const uint4 *)state_address<false>(offsetof(DeltaHeadState, history)) + threadIdx.x);
        ((uint4 *)history)[threadIdx.x] = position ? past : uint4{};
    }

    /* The convolution's inputs from the run's row `first` on. Negative rows come before the run, and any past
     * its end repeat its last. */
    template <int ROWS>
    __device__ __forceinline__ void load_channels(const History &history, int first,
                                                  uint2 (&to)[ROWS][DELTA_PARTS]) const {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            const Bf16 *row = qkv + (size_t)max(0, min(first + i, run.rows - 1)) * qkv_stride;
#pragma unroll
            for (int part = 0; part < DELTA_PARTS; part++) {
                to[i][part] = {};
                if (has_channels(part) && first + i >= 0)
                    to[i][part] = __ldcg((const uint2 *)(row + channel(part)));
            }
        }
        if (first >= 0) return;
#pragma unroll
        for (int i = 0; i < MIN(ROWS, HISTORY_ROWS); i++) {
#pragma unroll
            for (int part = 0; part < DELTA_PARTS; part++)
                if (first + i < 0)
                    to[i][part] = ((const uint2 *)history[HISTORY_ROWS + first + i][part])[lane];
        }
    }

    template <bool SNAPSHOT> __device__ __forceinline__ void save_matrix(const StateTiles &state) const {
#pragma unroll
        for (int i = 0; i < STATE_TILES; i++)
            __stcg(state_tile<SNAPSHOT>(i), {state[i][0], state[i][1], state[i][2], state[i][3]});
    }

    /* As it is after so many rows. The last warps take it, since the first has a single row's work. */
    template <bool SNAPSHOT>
    __device__ __forceinline__ void save_history(const History &history, int rows) const {
        int own_row = warp - (DELTA_WARPS - HISTORY_ROWS);
        if (own_row < 0) return;
        uint2 past[1][DELTA_PARTS];
        load_channels(history, rows - HISTORY_ROWS + own_row, past);
#pragma unroll
        for (int part = 0; part < DELTA_PARTS; part++) {
            uint32_t offset = ((own_row * DELTA_PARTS + part) * 32 + lane) * sizeof(uint2);
            __stcg((uint2 *)state_address<SNAPSHOT>(offsetof(DeltaHeadState, history) + offset),
                   past[0][part]);
        }
    }

    __device__ __forceinline__ float4 load_norm_weight() const {
        return p.out && has_channels(DELTA_V) ? ((const float4 *)p.out_norm.weight)[lane] : float4{};
    }

    /* The whole warp calls it. */
    __device__ __forceinline__ uint2 norm_and_gate(const OutputRow &row, float4 weight, uint2 gates) const {
        float4 x = ((const float4 *)row)[lane];
        x = scaled(x, rsqrtf(warp_sum_of_squares(x) * rcp_approx((float)p.shape.value_dim) + p.out_norm.eps));
        float4 gate = to_floats(gates);
        if (!p.shape.sigmoid_gate) weight = scaled(weight, gate);
        return to_pairs(
            scaled(scaled(x, weight), {sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)}));
    }

    __device__ __forceinline__ void write_output(int row, uint2 pairs) const {
        size_t head = (size_t)(run.row + row) * p.shape.value_heads + blockIdx.x;
        if (has_channels(DELTA_V)) __stcg((uint2 *)(p.out + head * p.shape.value_dim) + lane, pairs);
    }
};
