/* For one chunk of one value head: q, k and v, and the B, T and G of chunk.cuh. */
#include "backend/cuda/kernels/delta/chunk.cuh"
#include "backend/cuda/kernels/delta/inputs.cuh"

constexpr int WARP_ROWS = DELTA_CHUNK / DELTA_WARPS;

/* Rows past the chunk's last hold other rows' values. No earlier row depends on them, and they are not
 * written. */
struct PrepareMemory {
    Convolution conv;
    ChunkRows rows[2]; /* by DELTA_Q and DELTA_K */
    float transposed_a[DELTA_CHUNK][DELTA_CHUNK + 4];
    float log2_decays[DELTA_CHUNK];
    float betas[DELTA_CHUNK];

    /* Only with channel decays. */
    ChunkRows earlier_keys;            /* as token s of A and B */
    float4 warp_sums[DELTA_WARPS][32]; /* of the log decays */
};
static_assert(sizeof(PrepareMemory) <= DELTA_PREPARE_SHARED_BYTES);

DEVICE void activate_rows(const HeadBlock &head, DeltaChunk chunk, PrepareMemory &memory) {
    int first = head.warp * WARP_ROWS;
    RowInputs<WARP_ROWS, false> inputs;
    inputs.load(head, memory.conv, chunk.first + first);
#pragma unroll
    for (int part = 0; part < DELTA_PARTS; part++) {
        bool writes = head.writes(part) && head.has_channels(part);
        uint2 rows[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) rows[i] = to_pairs(inputs.activate(head, memory.conv, i, part));
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            if (part != DELTA_V) ((uint2 *)memory.rows[part % 2][first + i])[head.lane] = rows[i];
            if (writes && first + i < chunk.rows)
                *(uint2 *)(activated_row(head, chunk.first + first + i) + head.channel(part)) = rows[i];
        }
    }
    if (head.lane >= WARP_ROWS) return;
    memory.log2_decays[first + head.lane] = inputs.log2_decay(memory.conv);
    memory.betas[first + head.lane] = sigmoid(inputs.beta_logit);
}

DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator-(float4 a, float4 b) { return a + scaled(b, -1); }

/* G in base 2, for the lane's channels. */
struct ChannelSums {
    float4 rows[WARP_ROWS];
    float4 middle = {};
    float4 last = {};

    /* The whole block calls it. Rows past the chunk's last do not decay. */
    __device__ __forceinline__ ChannelSums(const HeadBlock &head, DeltaChunk chunk, PrepareMemory &memory,
                                           const RowInputs<WARP_ROWS, true> &inputs) {
        float4 sum = {};
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) {
            if (head.warp * WARP_ROWS + i < chunk.rows)
                sum = sum + inputs.log2_channel_decays(head, memory.conv, i);
            rows[i] = sum;
        }
        memory.warp_sums[head.warp][head.lane] = sum;
        __syncthreads(); /* every warp has used its logits, and written its sums */
        float4 before = {};
#pragma unroll
        for (int warp = 0; warp < DELTA_WARPS; warp++) {
            if (warp == head.warp) before = last;
            if (warp == DELTA_WARPS / 2) middle = last;
            last = last + memory.warp_sums[warp][head.lane];
        }
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++) rows[i] = rows[i] + before;
    }
};

/* The factors of channel decays go into q and k, so what remains of G is zeros. */
DEVICE void activate_and_decay_rows(const HeadBlock &head, DeltaChunk chunk, PrepareMemory &memory) {
    int first = head.warp * WARP_ROWS;
    RowInputs<WARP_ROWS, true> inputs;
    inputs.load(head, memory.conv, chunk.first + first);
    ChannelSums sums(head, chunk, memory, inputs);
    if (head.warp == 0 && head.has_channels(DELTA_K))
        ((float4 *)chunk_decays(head, chunk.first))[head.lane] = exp2_approx(sums.last);
#pragma unroll
    for (int i = 0, t = first; i < WARP_ROWS; i++, t++) {
        auto share = [&](ChunkRows &to, float4 x) { ((uint2 *)to[t])[head.lane] = to_pairs(x); };
        auto write = [&](int part, Bf16 *to, float4 x) {
            if (t < chunk.rows && head.has_channels(part)) ((uint2 *)to)[head.lane] = to_pairs(x);
        };
        Bf16 *activated = activated_row(head, chunk.first + t);
        float4 from_start = exp2_approx(sums.rows[i]);
        float4 from_middle = exp2_approx(sums.rows[i] - sums.middle);
        float4 q = inputs.activate(head, memory.conv, i, DELTA_Q);
        float4 k = inputs.activate(head, memory.conv, i, DELTA_K);
        share(memory.rows[DELTA_Q], scaled(q, from_middle));
        share(memory.rows[DELTA_K], scaled(k, from_middle));
        share(memory.earlier_keys, scaled(k, exp2_approx(sums.middle - sums.rows[i])));
        write(DELTA_Q, activated + head.first_channel(DELTA_Q), scaled(q, from_start));
        write(DELTA_K, activated + head.first_channel(DELTA_K), scaled(k, from_start));
        write(DELTA_K, late_keys(head, chunk.first + t), scaled(k, exp2_approx(sums.last - sums.rows[i])));
        write(DELTA_V, activated + head.first_channel(DELTA_V),
              inputs.activate(head, memory.conv, i, DELTA_V));
    }
    if (head.lane >= WARP_ROWS) return;
    memory.log2_decays[first + head.lane] = 0;
    memory.betas[first + head.lane] = sigmoid(inputs.beta_logit);
}

/* Lane t gets G[t], in base 2. */
DEVICE float running_sum(const PrepareMemory &memory) {
    return warp_prefix_sum(memory.log2_decays[threadIdx.x % 32]);
}

/* Each warp has a quarter of A or of B. */
DEVICE void relate_tokens(const HeadBlock &head, DeltaChunk chunk, PrepareMemory &memory,
                          const ChunkRows &earlier_keys, float own_sum) {
    int lane = head.lane;
    int part = head.warp / 4;
    int first_t = head.warp / 2 % 2 * 16;
    int first_s = head.warp % 2 * 16;
    float dots[2][4] = {};
#pragma unroll
    for (int dim = 0; dim < DELTA_DIM; dim += 16) {
        uint32_t a[4], b[4];
        ldmatrix(a, shared_address(&memory.rows[part][first_t + lane % 16][dim + lane / 16 * 8]));
        ldmatrix(b, operand_address(&earlier_keys[first_s][dim], sizeof earlier_keys[0]));
        mma(dots[0], a, b[0], b[1]);
        mma(dots[1], a, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int t = first_t + lane / 4 + i % 2 * 8;
        int s = first_s + i / 2 * 8 + lane % 4 * 2;
        float decayed[2];
#pragma unroll
        for (int j = 0; j < 2; j++) {
            float exponent = __shfl_sync(ALL_LANES, own_sum, t) - __shfl_sync(ALL_LANES, own_sum, s + j);
            decayed[j] = s + j <= t ? dots[i / 2][i % 2 * 2 + j] * exp2_approx(exponent) : 0;
            if (part == DELTA_K) memory.transposed_a[s + j][t] = decayed[j] * memory.betas[t];
        }
        if (part == DELTA_Q && t < chunk.rows)
            *(uint32_t *)&chunk_row(head, chunk.first + t)->attention[s] = to_bf16x2(decayed[0], decayed[1]);
    }
}

/* By forward substitution in FP32, which stays stable where the keys are nearly parallel. One warp calls it,
 * and a lane solves for one column of T. */
DEVICE void invert(const HeadBlock &head, DeltaChunk chunk, const PrepareMemory &memory) {
    float column[DELTA_CHUNK];
#pragma unroll
    for (int t = 0; t < DELTA_CHUNK; t++) column[t] = t == head.lane ? memory.betas[head.lane] : 0;
#pragma unroll
    for (int s = 0; s < DELTA_CHUNK; s++) {
#pragma unroll
        for (int t = (s + 1) / 4 * 4; t < DELTA_CHUNK; t += 4) {
            float4 a = *(const float4 *)&memory.transposed_a[s][t];
            if (t > s) column[t] = fmaf(-a.x, column[s], column[t]);
            if (t + 1 > s) column[t + 1] = fmaf(-a.y, column[s], column[t + 1]);
            if (t + 2 > s) column[t + 2] = fmaf(-a.z, column[s], column[t + 2]);
            if (t + 3 > s) column[t + 3] = fmaf(-a.w, column[s], column[t + 3]);
        }
    }
    DeltaChunkRow *row = chunk_row(head, chunk.first);
#pragma unroll
    for (int t = 0; t < DELTA_CHUNK; t++, row += head.p.shape.value_heads)
        if (t < chunk.rows) row->inverse[head.lane] = to_bf16(column[t]);
}

template <bool CHANNEL_DECAYS>
static __global__ void __launch_bounds__(32 * DELTA_WARPS, 3)
    delta_prepare_chunks(const __grid_constant__ DeltaRule p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &memory = *(PrepareMemory *)shared;
    pdl_launch_dependents();
    DeltaChunk chunk = p.chunks[blockIdx.y];
    HeadBlock head(p, chunk.run);
    memory.conv.load(head);
    pdl_wait();

    if constexpr (CHANNEL_DECAYS)
        activate_and_decay_rows(head, chunk, memory);
    else
        activate_rows(head, chunk, memory);
    __syncthreads(); /* q, k, the decays and the betas are written */
    float own_sum = running_sum(memory);
    relate_tokens(head, chunk, memory, CHANNEL_DECAYS ? memory.earlier_keys : memory.rows[DELTA_K], own_sum);
    __syncthreads(); /* A is written */
    if (head.warp == 0) invert(head, chunk, memory);
    if (head.warp == 1 && head.lane < chunk.rows)
        chunk_row(head, chunk.first + head.lane)->log2_decay_sum = own_sum;
}

void launch_delta_prepare_chunks(const Launch *launch, const DeltaRule *p) {
    with_index<2>(p->shape.channel_decays,
                  [&](auto index) { launch_kernel<delta_prepare_chunks<index.value>>(launch, *p); });
}
