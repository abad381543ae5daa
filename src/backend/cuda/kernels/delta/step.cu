/* The delta rule token by token, for decoding, drafts and --batch-invariant. Each warp prepares one row of a
 * tile, all of them then go through its rows together, and each norms its own row's output. */
#include "backend/cuda/kernels/delta/inputs.cuh"

struct StepMemory {
    Convolution conv;
    OutputRow values[DELTA_WARPS];         /* which the outputs replace */
    float rows[2][DELTA_WARPS][DELTA_DIM]; /* by DELTA_Q and DELTA_K */
    float decays[DELTA_WARPS][DELTA_DIM];  /* only a row's first, without channel decays */
    float betas[DELTA_WARPS];
};
static_assert(sizeof(StepMemory) <= DELTA_STEP_SHARED_BYTES);

/* The run's first row of what it keeps, and the replay reads. */
DEVICE Bf16 *kept_qkv(const HeadBlock &head) {
    const DeltaKept &kept = head.p.kept;
    return kept.qkv + ((size_t)head.layer * kept.rows + head.run.row) * delta_shape_channels(head.p.shape);
}

DEVICE float *kept_logits(const HeadBlock &head) {
    const DeltaKept &kept = head.p.kept;
    return kept.logits + ((size_t)head.layer * kept.rows + head.run.row) * head.logit_stride;
}

DEVICE void turn_into_replay(HeadBlock &head) {
    head.qkv = kept_qkv(head);
    head.qkv_stride = delta_shape_channels(head.p.shape);
    head.logits = kept_logits(head);
    head.run.rows = __ldcg(head.p.last_rows + blockIdx.y) - head.run.row + 1;
    head.run.defers = false;
}

template <bool CHANNEL_DECAYS>
DEVICE void keep_inputs(const HeadBlock &head, int row, const RowInputs<1, CHANNEL_DECAYS> &inputs) {
    Bf16 *qkv = kept_qkv(head) + row * delta_shape_channels(head.p.shape);
#pragma unroll
    for (int part = 0; part < DELTA_PARTS; part++)
        if (head.has_channels(part) && head.writes(part))
            *(uint2 *)(qkv + head.channel(part)) = inputs.channels[HISTORY_ROWS][part];
    float *logits = kept_logits(head) + row * head.logit_stride;
    if (CHANNEL_DECAYS && head.has_channels(DELTA_K))
        *(float4 *)(logits + head.channel(DELTA_Q)) = inputs.channel_logits[0];
    if (head.lane) return;
    if (!CHANNEL_DECAYS) logits[blockIdx.x] = inputs.decay_logit;
    logits[delta_shape_decays(head.p.shape) + blockIdx.x] = inputs.beta_logit;
}

/* The warp's row of the tile, which is the run's row `row`. Returns its gates. */
template <bool CHANNEL_DECAYS> DEVICE uint2 prepare_row(const HeadBlock &head, StepMemory &memory, int row) {
    uint2 gates = head.p.out ? head.load_gates(row) : uint2{};
    RowInputs<1, CHANNEL_DECAYS> inputs;
    inputs.load(head, memory.conv, row);
    if (head.run.defers) keep_inputs(head, row, inputs);
    float4 parts[DELTA_PARTS];
#pragma unroll
    for (int part = 0; part < DELTA_PARTS; part++) parts[part] = inputs.activate(head, memory.conv, 0, part);
    ((float4 *)memory.decays[head.warp])[head.lane] =
        CHANNEL_DECAYS ? exp2_approx(inputs.log2_channel_decays(head, memory.conv, 0))
                       : float4{exp2_approx(inputs.log2_decay(memory.conv))};
    ((float4 *)memory.rows[DELTA_Q][head.warp])[head.lane] = parts[DELTA_Q];
    ((float4 *)memory.rows[DELTA_K][head.warp])[head.lane] = parts[DELTA_K];
    ((float4 *)memory.values[head.warp])[head.lane] = parts[DELTA_V];
    if (head.lane == 0) memory.betas[head.warp] = sigmoid(inputs.beta_logit);
    return gates;
}

/* S^T x, for the lane's two value dimensions. `x` is at the lane's first pair. */
DEVICE float2 multiply(const StateTiles &state, const float2 *x) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * STATE_TILES; i++)
        sums[i % 4] = fmaf(state[i / 4][i % 4], i % 2 ? x[i / 4 * 4].y : x[i / 4 * 4].x, sums[i % 4]);
    return {warp_reduce<4>(sums[0] + sums[1], Add()), warp_reduce<4>(sums[2] + sums[3], Add())};
}

template <bool CHANNEL_DECAYS> DEVICE void update_state(StepMemory &memory, int row, StateTiles &state) {
    int lane = threadIdx.x % 32;
    auto q = (const float2 *)memory.rows[DELTA_Q][row] + lane % 4;
    auto k = (const float2 *)memory.rows[DELTA_K][row] + lane % 4;
    float *value = &memory.values[row][threadIdx.x / 32 * 16 + lane / 4];
    float decay = CHANNEL_DECAYS ? 1 : memory.decays[row][0];
    float beta = memory.betas[row];
    if constexpr (CHANNEL_DECAYS) {
        auto decays = (const float2 *)memory.decays[row] + lane % 4;
#pragma unroll
        for (int i = 0; i < 4 * STATE_TILES; i++)
            state[i / 4][i % 4] *= i % 2 ? decays[i / 4 * 4].y : decays[i / 4 * 4].x;
    }

    /* What the decayed state lacks of the value. */
    float2 recalled = multiply(state, k);
    float deltas[2] = {beta * fmaf(-decay, recalled.x, value[0]), beta * fmaf(-decay, recalled.y, value[8])};
    __syncwarp(); /* every lane has read its values */

    /* The update, and the output. */
#pragma unroll
    for (int i = 0; i < 4 * STATE_TILES; i++) {
        float &own = state[i / 4][i % 4];
        own = fmaf(i % 2 ? k[i / 4 * 4].y : k[i / 4 * 4].x, deltas[i % 4 / 2], own * decay);
    }
    float2 output = multiply(state, q);
    if (lane % 4 < 2) value[lane % 4 * 8] = lane % 4 ? output.y : output.x;
}

/* With two blocks on an SM, one's state moves while the other computes. */
template <bool CHANNEL_DECAYS>
static __global__ void __launch_bounds__(32 * DELTA_WARPS, 2)
    delta_step(const __grid_constant__ DeltaRule p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &memory = *(StepMemory *)shared;
    pdl_launch_dependents();
    if (p.last_rows) pdl_wait();

    /* Prologue, and the PDL wait. */
    HeadBlock head(p, blockIdx.y);
    const DeltaRun &run = head.run;
    if (run.slot < 0) {
        pdl_wait();
        for (int row = head.warp; p.out && row < run.rows; row += DELTA_WARPS) head.write_output(row, {});
        return;
    }
    if (p.last_rows) turn_into_replay(head);
    float4 norm_weight = head.load_norm_weight();
    StateTiles state;
    head.load_matrix(state);
    memory.conv.load(head);
    pdl_wait();
    if (!run.defers) head.save_history<false>(memory.conv.history, run.rows);

        /* Main loop. */
#pragma unroll 1
    for (int first = 0, end; first < run.rows; first = end) {
        end = delta_tile_end(first, DELTA_WARPS, run.rows, head.snapshot_rows());
        int own_row = first + head.warp;
        uint2 gates = own_row < end ? prepare_row<CHANNEL_DECAYS>(head, memory, own_row) : uint2{};
        __syncthreads(); /* the tile is filled */
#pragma unroll 1
        for (int row = 0; row < end - first; row++) update_state<CHANNEL_DECAYS>(memory, row, state);
        if (end == run.rows && !run.defers) head.save_matrix<false>(state);
        __syncthreads(); /* the outputs are written. Until the next barrier, only its own warp touches a row
                          */
        if (p.out && own_row < end)
            head.write_output(own_row, head.norm_and_gate(memory.values[head.warp], norm_weight, gates));
        if (end == head.snapshot_rows()) {
            head.save_matrix<true>(state);
            head.save_history<true>(memory.conv.history, end);
        }
    }
}

void launch_delta_step(const Launch *launch, const DeltaRule *p) {
    with_index<2>(p->shape.channel_decays,
                  [&](auto index) { launch_kernel<delta_step<index.value>>(launch, *p); });
}

/* The same machine code, so drafts leave the bits that plain decoding would. */
void launch_delta_replay(const Launch *launch, const DeltaRule *p) { launch_delta_step(launch, p); }
