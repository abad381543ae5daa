/* Takes a head's state through a run's chunks: the last three lines of chunk.cuh. Warps compute their
 * transposes, each for its own value dimensions, so one product's accumulators are the next one's A operand.
 */
#include "backend/cuda/kernels/delta/chunk.cuh"

constexpr int WARP_ROWS = DELTA_CHUNK / DELTA_WARPS;
constexpr int LATE_KEYS = DELTA_PARTS;

/* A warp's 16 value dimensions for each token, as accumulators. */
using ByToken = float[DELTA_CHUNK / 8][4];

/* Rows past a chunk's last are zeros, and so change nothing. */
struct ChunkStage {
    ChunkRows rows[DELTA_PARTS + 1]; /* and with channel decays the late keys */
    DeltaChunkRow chunk_rows[DELTA_CHUNK];
    float channel_decays[DELTA_DIM];
};

struct ScanMemory {
    ChunkStage stages[2];
    OutputRow outputs[DELTA_CHUNK];
    History history;
};
static_assert(sizeof(ScanMemory) <= DELTA_SCAN_SHARED_BYTES);

/* Eight threads take a row. */
template <bool CHANNEL_DECAYS>
DEVICE void copy_chunk(const HeadBlock &head, int first, int end, ChunkStage &stage) {
    int row = threadIdx.x / 8;
    int piece = threadIdx.x % 8;
    bool valid = first + row < end;
    int from = valid ? first + row : 0;
    const Bf16 *activated = activated_row(head, from);
#pragma unroll
    for (int part = 0; part < DELTA_PARTS + CHANNEL_DECAYS; part++) {
        const Bf16 *values = part == LATE_KEYS ? late_keys(head, from) : activated + head.first_channel(part);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int dim = 8 * piece + half * DELTA_DIM / 2;
            cp_async(shared_address(&stage.rows[part][row][dim]), values + dim,
                     valid && dim < head.width(part == LATE_KEYS ? DELTA_K : part));
        }
    }
    static_assert(sizeof(DeltaChunkRow) == 9 * sizeof(uint4));
    auto own = (const uint4 *)chunk_row(head, from);
    uint32_t to = shared_address(&stage.chunk_rows[row]);
    cp_async(to + piece * sizeof(uint4), own + piece, valid);
    if (piece == 0) cp_async(to + 8 * sizeof(uint4), own + 8, valid);
    if (CHANNEL_DECAYS && head.warp == 0)
        cp_async(shared_address(&stage.channel_decays[4 * head.lane]),
                 chunk_decays(head, first) + 4 * head.lane, head.has_channels(DELTA_K));
    cp_async_commit();
}

/* sums += x matrix^T, for a matrix with a row for each token. */
template <int TILES>
DEVICE void multiply(const float (&x)[TILES][4], const Bf16 *matrix, int row_bytes, ByToken &sums) {
    uint32_t address = operand_address(matrix, row_bytes);
#pragma unroll
    for (int step = 0; step < TILES / 2; step++) {
        uint32_t a[4], b[4];
        accumulators_operand(x, step, a);
#pragma unroll
        for (int tile = 0; tile < DELTA_CHUNK / 8; tile += 2) {
            ldmatrix(b, address + 8 * tile * row_bytes + 32 * step);
            mma(sums[tile], a, b[0], b[1]);
            mma(sums[tile + 1], a, b[2], b[3]);
        }
    }
}

/* S^T = decay S^T + deltas K */
template <bool CHANNEL_DECAYS>
DEVICE void update_state(StateTiles &state, float decay, const ByToken &deltas, const ChunkStage &stage) {
    int lane = threadIdx.x % 32;
    const ChunkRows &keys = stage.rows[CHANNEL_DECAYS ? LATE_KEYS : DELTA_K];
#pragma unroll
    for (int i = 0; i < 4 * STATE_TILES; i++)
        state[i / 4][i % 4] *=
            CHANNEL_DECAYS ? stage.channel_decays[i / 4 * 8 + lane % 4 * 2 + i % 2] : decay;
#pragma unroll
    for (int step = 0; step < DELTA_CHUNK / 16; step++) {
        uint32_t a[4], b[4];
        accumulators_operand(deltas, step, a);
#pragma unroll
        for (int tile = 0; tile < STATE_TILES; tile += 2) {
            ldmatrix_trans(b, shared_address(&keys[16 * step + lane % 16][8 * tile + lane / 16 * 8]));
            mma(state[tile], a, b[0], b[1]);
            mma(state[tile + 1], a, b[2], b[3]);
        }
    }
}

template <bool CHANNEL_DECAYS>
DEVICE void scan_chunk(const ChunkStage &stage, int rows, StateTiles &state, OutputRow *outputs) {
    constexpr int ELEMENTS = DELTA_CHUNK / 2; /* of a ByToken */
    constexpr int ROW_BYTES = sizeof stage.rows[0][0];
    int lane = threadIdx.x % 32;
    int first_dim = threadIdx.x / 32 * 16;
    auto token_of = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
    auto of_token = [&](float own, int i) {
        return CHANNEL_DECAYS ? 1 : __shfl_sync(ALL_LANES, own, token_of(i));
    };
    float own_sum = stage.chunk_rows[lane].log2_decay_sum;
    float last_sum = stage.chunk_rows[rows - 1].log2_decay_sum;
    float own_decay = exp2_approx(own_sum);
    float own_later_decay = exp2_approx(last_sum - own_sum);

    /* What the state before the chunk gives for the keys and for the queries. */
    ByToken residuals = {};
    ByToken results = {};
    multiply(state, stage.rows[DELTA_K][0], ROW_BYTES, residuals);
    multiply(state, stage.rows[DELTA_Q][0], ROW_BYTES, results);
    uint32_t values[2][4];
    ldmatrix_trans(values[0], operand_address(&stage.rows[DELTA_V][0][first_dim], ROW_BYTES));
    ldmatrix_trans(values[1], operand_address(&stage.rows[DELTA_V][16][first_dim], ROW_BYTES));
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) {
        uint32_t pair = values[i / 8][i % 8 / 2];
        float decay = of_token(own_decay, i);
        residuals[i / 4][i % 4] =
            fmaf(-decay, residuals[i / 4][i % 4], i % 2 ? high_half(pair) : low_half(pair));
        results[i / 4][i % 4] *= decay;
    }

    /* D, the outputs, and the new state. */
    ByToken deltas = {};
    multiply(residuals, stage.chunk_rows[0].inverse, sizeof(DeltaChunkRow), deltas);
    multiply(deltas, stage.chunk_rows[0].attention, sizeof(DeltaChunkRow), results);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) deltas[i / 4][i % 4] *= of_token(own_later_decay, i);
    update_state<CHANNEL_DECAYS>(state, exp2_approx(last_sum), deltas, stage);
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++)
        outputs[token_of(i)][first_dim + lane / 4 + i % 4 / 2 * 8] = results[i / 4][i % 4];
}

DEVICE void write_outputs(const HeadBlock &head, int first, int end, const OutputRow *outputs,
                          const uint2 (&gates)[WARP_ROWS], float4 norm_weight) {
    uint2 rows[WARP_ROWS];
    int own = head.warp * WARP_ROWS;
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++) rows[i] = head.norm_and_gate(outputs[own + i], norm_weight, gates[i]);
#pragma unroll
    for (int i = 0; i < WARP_ROWS; i++)
        if (first + own + i < end) head.write_output(first + own + i, rows[i]);
}

template <bool CHANNEL_DECAYS>
static __global__ void __launch_bounds__(32 * DELTA_WARPS, 1)
    delta_scan_chunks(const __grid_constant__ DeltaRule p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &memory = *(ScanMemory *)shared;
    pdl_launch_dependents();

    /* Prologue, and the PDL wait. */
    HeadBlock head(p, blockIdx.y);
    auto end_of = [&](int first) {
        return delta_tile_end(first, DELTA_CHUNK, head.run.rows, head.snapshot_rows());
    };
    float4 norm_weight = head.load_norm_weight();
    StateTiles state;
    head.load_matrix(state);
    head.load_history(memory.history);
    __syncthreads(); /* the history is written */
    pdl_wait();
    copy_chunk<CHANNEL_DECAYS>(head, 0, end_of(0), memory.stages[0]);
    head.save_history<false>(memory.history, head.run.rows);

    /* Main loop. */
#pragma unroll 1
    for (int first = 0, parity = 0; first < head.run.rows; parity ^= 1) {
        int end = end_of(first);
        const ChunkStage &stage = memory.stages[parity];
        cp_async_wait<0>();
        __syncthreads(); /* the stage has landed, and no warp still reads the other one or the outputs */
        if (end < head.run.rows)
            copy_chunk<CHANNEL_DECAYS>(head, end, end_of(end), memory.stages[parity ^ 1]);
        uint2 gates[WARP_ROWS];
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i++)
            gates[i] = head.load_gates(min(first + head.warp * WARP_ROWS + i, end - 1));
        scan_chunk<CHANNEL_DECAYS>(stage, end - first, state, memory.outputs);
        __syncthreads(); /* the outputs are written */
        write_outputs(head, first, end, memory.outputs, gates, norm_weight);
        if (end == head.snapshot_rows()) {
            head.save_matrix<true>(state);
            head.save_history<true>(memory.history, end);
        }
        first = end;
    }
    head.save_matrix<false>(state);
}

void launch_delta_scan_chunks(const Launch *launch, const DeltaRule *p) {
    with_index<2>(p->shape.channel_decays,
                  [&](auto index) { launch_kernel<delta_scan_chunks<index.value>>(launch, *p); });
}
